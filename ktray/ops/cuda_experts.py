"""Launches the kernels in kernels/gpu/experts.cu, which explains pairs, places and runs.

No launch depends on which experts were chosen, so all of this can be captured.
"""

import ctypes
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.cuda_linear import gemv_shape
from ktray.ops.expert_scratch import tokens_at_once
from ktray.ops.nvrtc import Kernel
from ktray.ops.routing import MAX_GPU_EXPERTS
from ktray.weights.quant import F32, QuantType

_TILE = 64
_SORT = Kernel("experts.cu", "ktray::sort_pairs")
_SWIGLU = Kernel("rows.cu", "ktray::swiglu")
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
    return [_SORT, _SWIGLU, _ADD, *(kernel for quant in set(types) for kernel in _products(quant).values())]


@dataclass(frozen=True)
class ExpertBank:
    """Some experts of one shape on the GPU, each in a slot."""

    gate: Matrix  # data is [slots, width, row bytes], contiguous
    up: Matrix
    downs: tuple[Matrix, ...]  # `down` cut along its columns into consecutive pieces, each [slots, hidden, row bytes]


class RoutedTokens:
    """float32 [T, hidden], with each token's int32 choices of experts and their weights, both [T, top_k]."""

    def __init__(self, x: Tensor, choices: Tensor, weights: Tensor) -> None:
        self._x, self._choices, self._weights = x, choices, weights

    def add_to(self, residual: Tensor, bank: ExpertBank, first: int = 0, counts: np.ndarray | None = None) -> None:
        """Adds the weighted result of every choice that falls in the bank, whose slot 0 is choice `first`.

        `counts`, the number of choices of each slot, allows tight grids. Without it the call can be captured.
        """
        if counts is not None and not counts.any():
            return
        step, width = tokens_at_once(self._choices.shape[1]), bank.gate.rows
        for start in range(0, len(residual), step):
            part = slice(start, start + step)
            pairs = _SortedPairs(self._choices[part], [bank.gate, bank.up, *bank.downs], first)
            both = pairs.multiply(self._x[part], [bank.gate, bank.up], x_by_token=True)
            inner = both.new_empty(len(both), width)
            _SWIGLU((len(both), -(-width // 256)), 256, inner, both, both.stride(0), None, width)
            for piece, down in zip(inner.split([down.columns for down in bank.downs], 1), bank.downs, strict=True):
                pairs.add_to(residual[part], pairs.multiply(piece, [down], x_by_token=False), self._weights[part])


class _SortedPairs:
    """The choices in `ids`, int32 [T, top_k], arranged for products with `matrices`, each [experts, rows, ...]."""

    def __init__(self, ids: Tensor, matrices: Sequence[Matrix], first: int) -> None:
        self._pairs, self._top_k = ids.numel(), ids.shape[1]
        experts = len(matrices[0].data)
        # With fewer pairs than experts, few share one, and it is quicker to read it again than to fill a tile.
        tiled = self._pairs > max(experts, 128) and all(_TILE in _products(matrix.type) for matrix in matrices)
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
            first,
            experts,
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
