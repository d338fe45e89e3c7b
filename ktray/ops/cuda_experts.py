"""Launches the kernels in kernels/gpu/experts.cu, which explains pairs, places and runs.

No launch depends on which experts were chosen, so all of this can be captured.
"""

import ctypes
import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.cuda_linear import gemv_shape
from ktray.ops.nvrtc import Kernel
from ktray.ops.routing import MAX_GPU_EXPERTS
from ktray.weights.quant import F32, QuantType

_TILE = 64
_SORT = Kernel("experts.cu", "ktray::sort_pairs")
_ADD = Kernel("experts.cu", "ktray::add_results")


class _ExpertProduct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "x", "y", "runs", "sources")),
        *((name, ctypes.c_int32) for name in ("x_stride", "y_stride", "rows", "columns", "row_bytes")),
    )


@functools.cache
def _products(quant: QuantType) -> dict[int, Kernel]:
    """By the length of a run. Tensor cores would round an F32 weight."""
    decoder = "ktray::" + quant.name.replace("_", "")
    kernels = {1: Kernel("experts.cu", f"ktray::expert_gemv<{decoder}>")}
    if quant != F32:
        kernels[_TILE] = Kernel("experts.cu", f"ktray::expert_gemm<{decoder}, {_TILE}>")
    return kernels


def kernels_for(types: Iterable[QuantType]) -> list[Kernel]:
    return [_SORT, _ADD, *(kernel for quant in set(types) for kernel in _products(quant).values())]


class SortedPairs:
    """The choices in `ids`, int32 [T, top_k], arranged for products with `matrices`, each [experts, rows, ...]."""

    def __init__(self, ids: Tensor, matrices: Sequence[Matrix]) -> None:
        self._pairs, self._top_k = ids.numel(), ids.shape[1]
        experts = len(matrices[0].data)
        # With fewer pairs than experts, few share one, and it is quicker to read it again than to fill a tile.
        tiled = self._pairs > experts and all(_TILE in _products(matrix.type) for matrix in matrices)
        self._length = _TILE if tiled else 1
        runs = self._pairs // _TILE + experts if tiled else self._pairs
        self._runs = ids.new_empty(runs, 3)
        self._places, self._sources = ids.new_empty(2, self._pairs)
        _SORT(
            1,
            MAX_GPU_EXPERTS,
            self._runs,
            self._places,
            self._sources,
            ids,
            self._pairs,
            self._top_k,
            self._length,
            runs,
        )

    def multiply(self, x: Tensor, matrices: Sequence[Matrix], x_by_token: bool) -> Tensor:
        """The products side by side, with a row for each place. `x` has a row for each token, or for each place."""
        y = torch.empty(self._pairs, sum(matrix.rows for matrix in matrices), dtype=torch.float32, device=x.device)
        address, runs = y.data_ptr(), len(self._runs)
        for matrix in matrices:
            product = _ExpertProduct(
                matrix.data.data_ptr(),
                x.data_ptr(),
                address,
                self._runs.data_ptr(),
                self._sources.data_ptr() if x_by_token else None,
                x.stride(0),
                y.stride(0),
                matrix.rows,
                matrix.columns,
                matrix.type.row_bytes(matrix.columns),
            )
            kernel = _products(matrix.type)[self._length]
            if self._length == 1:
                blocks, threads = gemv_shape(matrix.rows, matrix.columns, runs)
                kernel((blocks, 1, runs), threads, product)
            else:
                kernel((-(-matrix.rows // _TILE), 1, runs), 256, product)
            address += matrix.rows * y.element_size()
        return y

    def add_to(self, residual: Tensor, results: Tensor, weights: Tensor) -> None:
        """`results` has a row for each place, and `weights` is [T, top_k]."""
        tokens, hidden = residual.shape
        grid = (tokens, -(-hidden // 256))
        _ADD(grid, 256, residual, residual.stride(0), results, self._places, weights, self._top_k, hidden)
