"""Compiles the CUDA sources in kernels/gpu at first use, and launches their kernels.

NVRTC needs no toolkit, so the sources include only each other: "name.cuh" from their own folder and
"../name.h" from the one above. "tables.cuh" is generated.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
from collections.abc import Iterable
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


def _enter_context() -> None:
    """Torch makes its context current lazily, so a thread may have none yet."""
    check(driver.cuCtxSetCurrent(_context()), "selecting the GPU")


def _to_c(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, (int, np.integer)):
        if not -(2**31) <= value < 2**31:
            raise OverflowError(f"the kernel argument {value} does not fit an int32")
        return ctypes.c_int32(int(value))
    if isinstance(value, (float, np.floating)):
        return ctypes.c_float(float(value))
    return ctypes.c_void_p() if value is None else value


def _three(dimensions: Dimensions) -> tuple[int, ...]:
    return (*dimensions, 1, 1)[:3] if isinstance(dimensions, tuple) else (dimensions, 1, 1)


class Kernel:
    """One `__global__` function, named as in C++: Kernel("product.cu", "ktray::gemv<ktray::Q4K, 1>")."""

    def __init__(self, file: str, name: str) -> None:
        self.file = file
        self.name = name
        self._function: Any = None

    def load(self) -> None:
        """Compile and load now, which the first launch would otherwise do. Not for use inside a capture."""
        if self._function is None:
            major, minor = torch.cuda.get_device_capability(0)
            symbol, cubin = compile_kernel(self.file, self.name, f"sm_{major}{minor}")
            _enter_context()
            action = f"loading {self.name}"
            module = check(driver.cuModuleLoadData(cubin), action)
            self._function = check(driver.cuModuleGetFunction(module, symbol), action)

    def __call__(self, grid: Dimensions, block: Dimensions, *arguments: Any) -> None:
        """Launch on torch's current stream.

        A tensor is passed as its address, an int as int32, a float as float32, None as a null pointer and a
        ctypes value as it is. An empty grid launches nothing.
        """
        blocks = _three(grid)
        if 0 in blocks:
            return
        self.load()
        _enter_context()
        values = [_to_c(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = torch._C._cuda_getCurrentRawStream(0)
        result = driver.cuLaunchKernel(
            self._function, *blocks, *_three(block), 0, stream, ctypes.addressof(addresses), 0
        )
        check(result, self.name)


def load_all(kernels: Iterable[Kernel]) -> None:
    """Load in parallel; the compiler releases the GIL."""
    _context()
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        list(pool.map(Kernel.load, kernels))
