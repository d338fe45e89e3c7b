"""Chooses and launches the kernel for a product with stored weights."""

import ctypes
import functools
import itertools
from collections.abc import Sequence

from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.nvrtc import Kernel
from ktray.weights.quant import F32, QuantType

# Up to here the tensor-core kernel has too few tiles to fill a GPU.
MAX_GEMV_TOKENS = 16

_GEMV_TOKENS = (1, 2, 4, 8)
_GEMM_TILES = (64, 128)
_WEIGHTS_PER_LAUNCH = 3
_ROWS_PER_TEAM = 4
_UNIT = 16  # values that a thread decodes at a time
# Roughly what fills a large GPU.
_BUSY_THREADS = 60_000
_BUSY_TILES = 192


class _Product(ctypes.Structure):
    """See kernels/gpu/product.cu."""

    _fields_ = (
        ("weights", ctypes.c_void_p * _WEIGHTS_PER_LAUNCH),
        ("x", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("x_token_stride", ctypes.c_int64),
        ("x_head_stride", ctypes.c_int64),
        ("y_token_stride", ctypes.c_int64),
        ("starts", ctypes.c_int32 * (_WEIGHTS_PER_LAUNCH - 1)),
        ("rows", ctypes.c_int32),
        ("columns", ctypes.c_int32),
        ("row_bytes", ctypes.c_int32),
        ("tokens", ctypes.c_int32),
        ("accumulate", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


class TypeKernels:
    """Every kernel that reads one weight type."""

    def __init__(self, quant: QuantType) -> None:
        decoder = "ktray::" + quant.name.replace("_", "")
        self.embed = Kernel("rows.cu", f"ktray::embed<{decoder}>")
        self.gemv = {n: Kernel("product.cu", f"ktray::gemv<{decoder}, {n}>") for n in _GEMV_TOKENS}
        # Tensor cores would round an F32 weight.
        tiles = () if quant == F32 else _GEMM_TILES
        self.gemm = {n: Kernel("product.cu", f"ktray::gemm<{decoder}, {n}>") for n in tiles}

    def all(self) -> list[Kernel]:
        return [self.embed, *self.gemv.values(), *self.gemm.values()]


@functools.cache
def type_kernels(quant: QuantType) -> TypeKernels:
    return TypeKernels(quant)


def multiply(x: Tensor, weights: Sequence[Matrix], y: Tensor, scale: float, accumulate: bool) -> None:
    """Write or add the products to `y`, side by side. With heads, `x` and `y` have three dimensions.

    Neighbouring weights of one type share a launch.
    """
    if x.data_ptr() % 16:
        x = x.clone()
    tokens = x.shape[0]
    heads, head_stride = (x.shape[1], x.stride(1)) if x.ndim == 3 else (1, 0)
    address = y.data_ptr()
    for quant, run in itertools.groupby(weights, lambda weight: weight.type):
        while group := list(itertools.islice(run, _WEIGHTS_PER_LAUNCH)):
            ends = list(itertools.accumulate(weight.rows for weight in group))
            rows, columns = ends[-1], group[0].columns
            product = _Product(
                tuple(weight.data.data_ptr() for weight in group),
                x.data_ptr(),
                address,
                x.stride(0),
                head_stride,
                y.stride(0),
                (*ends, rows)[: _WEIGHTS_PER_LAUNCH - 1],
                rows,
                columns,
                quant.row_bytes(columns),
                tokens,
                accumulate,
                scale,
            )
            _launch(type_kernels(quant), product, heads)
            address += rows * y.element_size()


def _launch(kernels: TypeKernels, product: _Product, heads: int) -> None:
    tokens, rows = product.tokens, product.rows
    if kernels.gemm and tokens > MAX_GEMV_TOKENS:
        small, large = _GEMM_TILES
        busy = tokens > small and _count(rows, large) * _count(tokens, large) * heads >= _BUSY_TILES
        tile = large if busy else small
        kernels.gemm[tile]((_count(rows, tile), _count(tokens, tile), heads), 256, product)
    else:
        blocks, threads = gemv_shape(rows, product.columns, heads)
        step = next((n for n in _GEMV_TOKENS if n >= tokens), _GEMV_TOKENS[-1])
        kernels.gemv[step]((blocks, _count(tokens, step), heads), threads, product)


def gemv_shape(rows: int, columns: int, matrices: int) -> tuple[int, tuple[int, int]]:
    """How many blocks cover one matrix, and the dimensions of each."""
    teams = _count(rows, _ROWS_PER_TEAM)
    team = _team_size(teams * matrices, columns)
    teams_per_block = max(1, 128 // team)
    return _count(teams, teams_per_block), (team, teams_per_block)


def _team_size(teams: int, columns: int) -> int:
    """A warp where rows are long enough; more where there are too few rows to fill the GPU."""
    size = 8
    while size < min(256, columns // _UNIT) and (size < 32 or teams * size < _BUSY_THREADS):
        size *= 2
    return size


def _count(total: int, size: int) -> int:
    return -(-total // size)
