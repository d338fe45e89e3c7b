"""Routed experts on the CPU, by the C++ kernels in kernels/cpu. Imports no torch."""

import os
from collections.abc import Sequence

import numpy as np

from ktray import _native
from ktray.weights.weight import Weight


class ExpertKernel:
    """Has one thread for each of `cpus`, counting the caller's. Only one thread may call it at a time."""

    def __init__(self, cpus: Sequence[int], shares_cores: bool, hidden: int, top_k: int, max_tokens: int) -> None:
        self.isa = _native.current_isa()
        self.native = _native.Experts(list(cpus), shares_cores, hidden, top_k, max_tokens)
        self._weights: dict[int, tuple[Weight, ...]] = {}

    def add_layer(self, layer: int, gate: Sequence[Weight], up: Sequence[Weight], down: Sequence[Weight]) -> None:
        """One matrix of each kind for each expert, read in place. Widths may differ, and may be 0."""
        experts = [_native.Expert(*map(_matrix, weights)) for weights in zip(gate, up, down, strict=True)]
        self.native.add_layer(layer, experts)
        self._weights[layer] = (*gate, *up, *down)

    def run(self, layer: int, x: np.ndarray, ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """[T, hidden], and int32 ids and their weights [T, top_k] -> the weighted sums, [T, hidden].

        An id of -1 stands for an expert that is computed elsewhere, and adds nothing.
        """
        out = np.empty(x.shape, np.float32)
        self.native.run(layer, x, ids, weights, out)
        return out

    def read_bandwidth(self, seconds: float) -> float:
        """Bytes a second that the threads read from the layers' weights with no arithmetic: the limit of `run`."""
        allowed = os.sched_getaffinity(0)
        self.native.pool.pin_caller()
        try:
            return self.native.read_bandwidth(seconds)
        finally:
            os.sched_setaffinity(0, allowed)


def _matrix(weight: Weight) -> _native.Matrix:
    rows, columns = weight.shape
    return _native.Matrix(weight.type.id, weight.data.ctypes.data, weight.data.strides[0], rows, columns)
