"""Chooses and launches the kernel for a product with stored weights."""

import ctypes
import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.cuda_inputs import Activations, Inputs
from ktray.ops.cuda_types import GEMM_ROWS, GEMV_STEPS, LARGE_TILE, SMALL_TILE, TypeKernels, type_kernels

# Up to here the tensor-core kernel has too few tiles to fill a GPU.
MAX_GEMV_TOKENS = 16

_WEIGHTS_PER_LAUNCH = 3
# See kernels/gpu/gemv.cu.
_GEMV_THREADS, _ROWS_PER_TEAM, _SPAN, _SMALLEST_TEAM = 256, 4, 32, 4
# Roughly a block for each multiprocessor of a large GPU. That leaves room for the next kernels to start early.
_BUSY_THREADS = 30_000
BUSY_TILES = 128


class Product(ctypes.Structure):
    """See kernels/gpu/product.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("first", "second", "third", "y")),
        ("y_stride", ctypes.c_int64),
        *(
            (name, ctypes.c_int32)
            for name in ("second_start", "third_start", "rows", "columns", "row_bytes", "tokens", "accumulate")
        ),
        ("scale", ctypes.c_float),
    )


class Selection(ctypes.Structure):
    """See kernels/gpu/product.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("choices", "runs", "sources")),
        *((name, ctypes.c_int32) for name in ("first", "count", "repeats")),
    )


_BY_HEAD = Selection()


def multiply(x: Activations, weights: Sequence[Matrix], y: Tensor, scale: float, accumulate: bool) -> None:
    """Write or add the products to `y`, side by side. With heads, `y` has three dimensions."""
    tokens, heads = x.tokens, x.heads
    for kernels, product in products(weights, y, scale, accumulate):
        if kernels.gemm and tokens > MAX_GEMV_TOKENS:
            tiles = divide_up(product.rows, GEMM_ROWS) * divide_up(tokens, LARGE_TILE) * heads
            tile = LARGE_TILE if tokens > SMALL_TILE and tiles >= BUSY_TILES else SMALL_TILE
            gemm(kernels, tile, x.packed(kernels.operands), product, _BY_HEAD, divide_up(tokens, tile), heads)
        else:
            step = next((n for n in GEMV_STEPS if n >= tokens), GEMV_STEPS[-1])
            gemv(kernels, step, x.as_given(), product, _BY_HEAD, heads)


def products(
    weights: Sequence[Matrix], y: Tensor, scale: float, accumulate: bool
) -> Iterator[tuple[TypeKernels, Product]]:
    """A launch for each few neighbouring weights of one type."""
    address, stride, tokens = y.data_ptr(), y.stride(0), y.shape[0]
    groups: list[list[Matrix]] = []
    for weight in weights:
        if not groups or groups[-1][0].type.id != weight.type.id or len(groups[-1]) == _WEIGHTS_PER_LAUNCH:
            groups.append([])
        groups[-1].append(weight)
    for group in groups:
        addresses, ends, rows = [0] * _WEIGHTS_PER_LAUNCH, [], 0
        for index, weight in enumerate(group):
            addresses[index] = weight.data.data_ptr()
            rows += weight.rows
            ends.append(rows)
        quant, columns = group[0].type, group[0].columns
        sizes = ends[0], (*ends, rows)[1], rows, columns, quant.row_bytes(columns), tokens
        yield type_kernels(quant), Product(*addresses, address, stride, *sizes, accumulate, scale)
        address += 4 * rows


def gemm(
    kernels: TypeKernels, tile: int, x: Inputs, product: Product, selection: Selection, runs: int, heads: int = 1
) -> None:
    kernels.gemm[tile]((divide_up(product.rows, GEMM_ROWS), runs, heads), GEMM_ROWS, x, product, selection)


def gemv(kernels: TypeKernels, step: int, x: Inputs, product: Product, selection: Selection, heads: int = 1) -> None:
    """A block takes `step` tokens."""
    teams, steps = divide_up(product.rows, _ROWS_PER_TEAM), divide_up(product.tokens, step)
    team = _team_size(teams * steps * heads, min(product.columns, kernels.chunks[step]) // _SPAN)
    block = team, _GEMV_THREADS // team
    kernels.gemv[step]((divide_up(teams, block[1]), steps, heads), block, x, product, selection)


@functools.lru_cache(maxsize=1024)
def _team_size(teams: int, spans: int) -> int:
    """Small teams let many rows share a block's inputs. Larger ones are for too few rows to fill the GPU."""
    size = _SMALLEST_TEAM
    while size < spans and (size < 16 or teams * size < _BUSY_THREADS):
        size *= 2
    return size


def divide_up(total: int, size: int) -> int:
    return -(-total // size)
