import contextlib

import pytest

from tests.attention.driver import LIMITS, Driver, on_cpu
from tests.support.blocks import ISAS, instruction_set

GPUS = ["emulated", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-fa2"))]


def _open_gpu(name):
    from ktray.ops.cuda import CudaOps
    from tests.support.emulator import emulated_gpu

    return emulated_gpu(8) if name == "emulated" else contextlib.nullcontext(CudaOps(hopper=name == "cuda"))


@pytest.fixture(params=ISAS)
def isa(request):
    with instruction_set(request.param):
        yield


@pytest.fixture(params=GPUS)
def gpu(request):
    """Its `Ops`."""
    with _open_gpu(request.param) as ops:
        yield ops


@pytest.fixture(params=[*ISAS, *GPUS])
def build(request):
    if request.param in ISAS:
        with instruction_set(request.param):
            yield on_cpu
        return
    from ktray.attention.gpu import GpuAttention

    with _open_gpu(request.param) as ops:
        yield lambda spec: Driver(ops, GpuAttention(ops, spec, LIMITS), spec)
