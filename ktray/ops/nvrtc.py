"""Compiles the CUDA sources in kernels/gpu at first use, and launches their kernels.

NVRTC needs no toolkit, so the sources include only each other: "name.cuh" from their own folder and
"../name.h" from the one above. "tables.cuh" is generated.
"""

import contextlib
import ctypes
import functools
import hashlib
import itertools
import operator
import os
import struct
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from ktray.errors import KtrayError
from ktray.ops.cuda_tables import tables_header

_PACKAGE = Path(__file__).resolve().parents[1]
SOURCES = (_PACKAGE if (_PACKAGE / "kernels" / "gpu").is_dir() else _PACKAGE.parent) / "kernels" / "gpu"
_COMPILER_VERSION = nvrtc.nvrtcVersion()[1:]

Dimensions = int | tuple[int, ...]


class CudaError(KtrayError):
    """The CUDA driver or compiler refused a call."""


def check(result: tuple[Any, ...], action: str) -> Any:
    """The value in what a `cuda.bindings` function returned, which starts with a status."""
    if result[0]:
        raise CudaError(f"{action} failed with {result[0].name}")
    return result[-1]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ktray"


def compile_kernel(file: str, name: str, architecture: str) -> tuple[bytes, bytes]:
    """The symbol and the cubin of one kernel, for an architecture such as "sm_86". Needs no GPU."""
    source = (SOURCES / file).read_bytes()
    headers = {path.name.encode(): path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))}
    headers |= {f"../{path.name}".encode(): path.read_bytes() for path in sorted(SOURCES.parent.glob("*.h"))}
    headers[b"tables.cuh"] = tables_header()
    options = [f"--gpu-architecture={architecture}".encode(), b"--std=c++17"]
    key = hashlib.sha256(repr((source, headers, name, options, _COMPILER_VERSION)).encode())
    entry = cache_folder() / "kernels" / key.hexdigest()

    with contextlib.suppress(OSError):
        symbol, _, cubin = entry.read_bytes().partition(b"\n")
        if cubin:
            return symbol, cubin
    symbol, cubin = _run_nvrtc(file, source, headers, name, options)
    with contextlib.suppress(OSError):
        write_atomically(entry, symbol + b"\n" + cubin)
    return symbol, cubin


def _run_nvrtc(
    file: str, source: bytes, headers: dict[bytes, bytes], name: str, options: list[bytes]
) -> tuple[bytes, bytes]:
    action = f"compiling {name}"
    expression = name.encode()
    program = check(
        nvrtc.nvrtcCreateProgram(source, file.encode(), len(headers), [*headers.values()], [*headers]), action
    )
    try:
        check(nvrtc.nvrtcAddNameExpression(program, expression), action)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(check(nvrtc.nvrtcGetProgramLogSize(program), action))
            check(nvrtc.nvrtcGetProgramLog(program, log), action)
            raise CudaError(f"{action} failed with {status.name}:\n{log[:-1].decode(errors='replace')}")
        cubin = bytearray(check(nvrtc.nvrtcGetCUBINSize(program), action))
        check(nvrtc.nvrtcGetCUBIN(program, cubin), action)
        return check(nvrtc.nvrtcGetLoweredName(program, expression), action), bytes(cubin)
    finally:
        check(nvrtc.nvrtcDestroyProgram(program), action)


def write_atomically(path: Path, content: bytes) -> None:
    """Several stages may write the same file at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(Path(folder) / path.name, "wb") as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        os.replace(draft.name, path)


@functools.cache
def _context() -> Any:
    """The device's primary context, which is the one that torch uses."""
    torch.cuda.init()
    check(driver.cuInit(0), "starting the CUDA driver")
    device = check(driver.cuDeviceGet(0), "finding the GPU")
    return check(driver.cuDevicePrimaryCtxRetain(device), "opening the GPU")


def enter_context() -> None:
    """Torch makes its context current lazily, so a thread may have none yet."""
    check(driver.cuCtxSetCurrent(_context()), "selecting the GPU")


class _Arguments:
    """Where one thread lays out a kernel's arguments of some types, as a launch wants them."""

    def __init__(self, values: Sequence[Any]) -> None:
        encodings = [_encoding(value) for value in values]
        codes, self._converters = [code for code, _ in encodings], [convert for _, convert in encodings]
        # Each has its own aligned place, so that padding needs no thought.
        sizes = [-(-struct.calcsize(code) // 8) * 8 for code in codes]
        self._layout = struct.Struct("".join(f"{code}0q" for code in codes))
        self._buffer = (ctypes.c_int64 * (sum(sizes) // 8))()
        starts = itertools.accumulate(sizes, initial=ctypes.addressof(self._buffer))
        self._addresses = (ctypes.c_void_p * (len(sizes) + 1))(*starts)
        self.address = ctypes.addressof(self._addresses)

    def write(self, values: Sequence[Any]) -> None:
        self._layout.pack_into(self._buffer, 0, *map(operator.call, self._converters, values))


def _encoding(value: Any) -> tuple[str, Callable[[Any], Any]]:
    """A `struct` code, and what turns a value of this type into what the code takes."""
    if isinstance(value, torch.Tensor):
        return "P", torch.Tensor.data_ptr
    if isinstance(value, (int, np.integer)):
        return "i", int
    if isinstance(value, (float, np.floating)):
        return "f", float
    return ("P", bool) if value is None else (f"{ctypes.sizeof(value)}s", bytes)


class _Launching(threading.local):
    """The state of each thread that launches kernels."""

    def __init__(self) -> None:
        self.arguments: dict[tuple[type, ...], _Arguments] = {}
        self.overlapping = False


_launching = _Launching()


@contextlib.contextmanager
def overlapping(allowed: bool) -> Iterator[None]:
    """Lets this thread's kernels start before the previous one ends, if they are written for it. Needs Hopper."""
    _launching.overlapping = allowed
    try:
        yield
    finally:
        _launching.overlapping = False


def _three(dimensions: Dimensions) -> tuple[int, ...]:
    return (*dimensions, 1, 1)[:3] if isinstance(dimensions, tuple) else (dimensions, 1, 1)


class Kernel:
    """One `__global__` function, named as in C++: Kernel("rows.cu", "ktray::embed<ktray::Q4K>").

    `shared_bytes` is its dynamic shared memory. `overlaps` says that it calls `await_previous` (kernels/gpu/ptx.cuh).
    """

    def __init__(self, file: str, name: str, shared_bytes: int = 0, overlaps: bool = False) -> None:
        self.file = file
        self.name = name
        self.shared_bytes = shared_bytes
        self._overlaps = overlaps
        self._function: Any = None

    def load(self) -> None:
        """Compile and load now, which the first launch would otherwise do. Not for use inside a capture."""
        if self._function is None:
            major, minor = torch.cuda.get_device_capability(0)
            symbol, cubin = compile_kernel(self.file, self.name, f"sm_{major}{minor}")
            enter_context()
            action = f"loading {self.name}"
            module = check(driver.cuModuleLoadData(cubin), action)
            function = check(driver.cuModuleGetFunction(module, symbol), action)
            if self.shared_bytes:
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(driver.cuFuncSetAttribute(function, limit, self.shared_bytes), action)
            self._function = function

    def __call__(self, grid: Dimensions, block: Dimensions, *arguments: Any) -> None:
        """Launch on torch's current stream.

        A tensor is passed as its address, an int as int32, a float as float32, None as a null pointer and a
        ctypes value as it is. An empty grid launches nothing.
        """
        dimensions = _three(grid) + _three(block)
        if 0 in dimensions:
            return
        if self._function is None:
            self.load()
        types = tuple(map(type, arguments))
        packed = _launching.arguments.get(types)
        if packed is None:
            enter_context()
            packed = _launching.arguments[types] = _Arguments(arguments)
        packed.write(arguments)
        stream = torch._C._cuda_getCurrentRawStream(0)
        if self._overlaps and _launching.overlapping:
            result = driver.cuLaunchKernelEx(self._early_start(dimensions, stream), self._function, packed.address, 0)
        else:
            result = driver.cuLaunchKernel(self._function, *dimensions, self.shared_bytes, stream, packed.address, 0)
        check(result, self.name)

    def _early_start(self, dimensions: tuple[int, ...], stream: int) -> Any:
        """Asks for a programmatic dependent launch."""
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = dimensions[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = dimensions[3:]
        config.sharedMemBytes, config.hStream = self.shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = [attribute], 1
        return config


def load_all(kernels: Iterable[Kernel]) -> None:
    """Load in parallel; the compiler releases the GIL."""
    _context()
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(Kernel.load, kernels))
