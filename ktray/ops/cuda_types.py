"""The kernels that are compiled for each weight type."""

import functools
import math

import torch

from ktray.ops.nvrtc import Kernel
from ktray.weights.quant import F16, F32, FP8, QuantType

GEMV_STEPS = (1, 4, 8)  # tokens of a gemv's block
SMALL_TILE, LARGE_TILE = 32, 128  # tokens of a gemm's block
GEMM_ROWS = 128  # and its rows and threads

_INPUT_PITCH = 144  # see kernels/gpu/gemm.cu
_COPY = 16  # bytes


class TypeKernels:
    def __init__(self, quant: QuantType) -> None:
        decoder = "ktray::" + quant.name.replace("_", "")
        self.embed = Kernel("rows.cu", f"ktray::embed<{decoder}>", overlaps=True)
        # The columns of a gemv's inputs that its shared memory holds, as floats or as int16s.
        room = 8192 if quant.is_float or quant == FP8 else 16384
        self.chunks = {tokens: min(8192, room // tokens) for tokens in GEMV_STEPS}
        self.gemv = {
            tokens: Kernel("gemv.cu", f"ktray::gemv<{decoder}, {tokens}, {chunk}>", overlaps=True)
            for tokens, chunk in self.chunks.items()
        }
        # Tensor cores would round an F32 weight.
        tiles = () if quant == F32 else (SMALL_TILE, LARGE_TILE)
        self.gemm = {tile: _gemm_kernel(quant, decoder, tile) for tile in tiles}
        self.operands = torch.float16 if quant == F16 else torch.bfloat16

    def products(self) -> list[Kernel]:
        return [*self.gemv.values(), *self.gemm.values()]


@functools.cache
def type_kernels(quant: QuantType) -> TypeKernels:
    return TypeKernels(quant)


def _gemm_kernel(quant: QuantType, decoder: str, tile: int) -> Kernel:
    """Weights reach shared memory in slabs of whole blocks, by aligned copies that may start before a row does."""
    columns = 64 if quant.is_float else max(128, quant.block_size)
    size = quant.row_bytes(columns)
    skew = 0 if quant.is_float else _COPY - math.gcd(quant.block_bytes, _COPY)
    pitch = _COPY * (-(-(size + skew) // _COPY) | 1)  # an odd number of copies spreads rows over the banks
    name = f"ktray::gemm<{decoder}, {tile}, {columns}, {size}, {pitch}>"
    # No `overlaps`: started early, a small grid crowds onto the few multiprocessors with room, and takes twice as long.
    return Kernel("gemm.cu", name, shared_bytes=2 * (tile * _INPUT_PITCH + GEMM_ROWS * pitch))
