"""Asks the CUDA driver about a GPU that nvidia-smi cannot describe.

That takes a CUDA context, so this file runs as a short process of its own. It needs only the driver's library.
"""

import ctypes
import json
import os
import subprocess
import sys
import uuid
from typing import Any, NamedTuple

_INTEGRATED, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 18, 75, 76  # of CUdevice_attribute
_TIMEOUT_SECONDS = 60


class CudaDevice(NamedTuple):
    cuda_version: int  # the newest that the driver runs, such as 13000
    uuid: str  # without the prefix GPU- or MIG-
    name: str
    capability: float
    is_integrated: bool
    free_bytes: int
    total_bytes: int


class CudaError(Exception):
    pass


def ask_cuda(selector: str) -> CudaDevice:
    """`selector` is a UUID or nvidia-smi's number for the card."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": selector, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    command = [sys.executable, "-I", "-S", __file__]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise CudaError(f"no answer within {_TIMEOUT_SECONDS} s") from None
    if done.returncode:
        raise CudaError(done.stderr.strip().rpartition("\n")[2] or f"the driver crashed with status {done.returncode}")
    return CudaDevice(*json.loads(done.stdout.splitlines()[-1]))


def _describe_first_device() -> CudaDevice:
    library = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: Any) -> None:
        if status := getattr(library, function)(*arguments):
            error = ctypes.c_char_p(b"unknown error")
            library.cuGetErrorName(status, ctypes.byref(error))
            raise CudaError(f"{function} returned {(error.value or b'error %d' % status).decode()}")

    def integer(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        call(function, ctypes.byref(result), *arguments)
        return result.value

    call("cuInit", 0)
    device = integer("cuDeviceGet", 0)
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetUuid_v2", identifier, device)  # unlike the first version, it gives a MIG instance's own UUID
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    major, minor = (integer("cuDeviceGetAttribute", part, device) for part in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
    return CudaDevice(
        cuda_version=integer("cuDriverGetVersion"),
        uuid=str(uuid.UUID(bytes=identifier.raw)),
        name=name.value.decode(),
        capability=float(f"{major}.{minor}"),
        is_integrated=bool(integer("cuDeviceGetAttribute", _INTEGRATED, device)),
        free_bytes=free.value,
        total_bytes=total.value,
    )


if __name__ == "__main__":
    try:
        print(json.dumps(_describe_first_device()))
    except (CudaError, OSError, AttributeError) as failure:  # the last is for a function that an old driver lacks
        sys.exit(str(failure))
