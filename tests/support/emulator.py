"""Runs the GPU's kernels on CPU tensors, from their own sources and through the code that launches them."""

import ctypes
import functools
import re
import shutil
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ktray.ops import nvrtc
from ktray.ops.cuda import CudaOps
from ktray.ops.cuda_tables import tables_header

_HERE = Path(__file__).parent
# The last two keep each library's variables its own.
_FLAGS = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-shared", "-fPIC", "-fno-gnu-unique", "-Wl,-Bsymbolic"]
_ENTRY = """
extern "C" const char* launch_{index}(const unsigned* shape, void** values) {{
  return host::launch<&{name}>(&{name}, shape, values);
}}
"""


def compile_on_host(source):
    """A library of C++ that may include any of the GPU's sources."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in nvrtc.SOURCES.glob("*.cu*"):
            text = path.read_text().replace("__shared__ alignas(16)", "alignas(16) __shared__")
            (folder / path.name).write_text(text)
        shutil.copy(_HERE / "cuda_on_host.h", folder / "ptx.cuh")
        (folder / "tables.cuh").write_bytes(tables_header())
        (folder / "all.cpp").write_text(source)
        subprocess.run(["c++", *_FLAGS, f"-I{_HERE}", "all.cpp", "-o", "all.so"], cwd=folder, check=True)
        return ctypes.CDLL(str(folder / "all.so"))


@functools.cache
def _entries(file, names):
    entries = "".join(_ENTRY.format(index=index, name=name) for index, name in enumerate(names))
    library = compile_on_host(f'#include "{file}"\n{entries}')
    return {name: library[f"launch_{index}"] for index, name in enumerate(names)}


@functools.cache
def _entry(file, name):
    """A file's kernels that are not templates are compiled together."""
    text = (nvrtc.SOURCES / file).read_text()
    plain = re.findall(r"(?<!>\n)__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", text)
    entry = _entries(file, (name,) if "<" in name else tuple(f"ktray::{each}" for each in plain))[name]
    entry.restype = ctypes.c_char_p
    return entry


class EmulatedOps(CudaOps):
    def __init__(self):
        self.device, self.hopper, self.recording = torch.device("cpu"), False, None

    def capture(self, run):
        """As in a graph, grids and arguments stay as they were."""
        launches = self.recording = []
        result, self.recording = run(), None

        def replay():
            for launch in launches:
                launch()
            return result

        return replay


@contextmanager
def emulated_gpu(multiprocessors):
    """Yields its `Ops`. New floats are NaN."""
    ops = EmulatedOps()

    def call(kernel, grid, block, *arguments):
        packed = nvrtc._Arguments(arguments)
        packed.write(arguments)
        sizes = [struct.calcsize(nvrtc._encoding(value)[0]) for value in arguments]
        shape = [*nvrtc._three(grid), *nvrtc._three(block), kernel.shared_bytes, *sizes, 0]

        def launch(alive=arguments):
            entry = _entry(kernel.file, kernel.name)
            failure = entry((ctypes.c_uint * len(shape))(*shape), ctypes.c_void_p(packed.address))
            assert not failure, f"{kernel.name}: {failure.decode()}"

        if ops.recording is None:
            launch()
        else:
            ops.recording.append(launch)

    properties = SimpleNamespace(multi_processor_count=multiprocessors)
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    with (
        mock.patch.multiple(nvrtc.Kernel, __call__=call, load=lambda kernel: None),
        mock.patch.object(nvrtc, "_context"),
        mock.patch.multiple(torch.cuda, Event=mock.Mock, get_device_properties=lambda device: properties),
    ):
        torch.use_deterministic_algorithms(True)  # which fills what `torch.empty` returns
        try:
            yield ops
        finally:
            torch.use_deterministic_algorithms(was_deterministic)
