"""Measures how fast the expert kernels read memory, which is what limits decoding. Imports no torch."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ktray.experts.kernel import ExpertKernel
from ktray.weights.weight import Weight

_HIDDEN = 2048  # and the width, so that all three matrices have one shape
_EXPERT_BYTES = 3 * _HIDDEN * _HIDDEN * 4
# Several times the last-level cache that so many cores may have.
_LEAST_BYTES, _BYTES_PER_CPU, _MOST_BYTES = 768 << 20, 64 << 20, 3 << 30


def measure_bandwidth(nodes: Sequence[Sequence[int]], memory_bytes: int, seconds: float = 1.0) -> float:
    """Bytes a second in all, with a thread on each CPU and every node reading its own memory at the same time.

    Takes about `memory_bytes` at most. The weights are float32, which needs the least arithmetic for its size.
    """
    with ThreadPoolExecutor(len(nodes)) as pool:
        readers = list(pool.map(partial(_Reader, most_bytes=memory_bytes // len(nodes)), nodes))
        return sum(pool.map(partial(_Reader.rate, seconds=seconds), readers))


class _Reader:
    """Moves the calling thread to its node."""

    def __init__(self, cpus: Sequence[int], most_bytes: int) -> None:
        self._cpus = cpus
        os.sched_setaffinity(0, cpus)
        size = min(max(_LEAST_BYTES, len(cpus) * _BYTES_PER_CPU), _MOST_BYTES, most_bytes)
        count = max(1, size // _EXPERT_BYTES)
        self._weights = Weight.from_floats(np.full((3, count, _HIDDEN, _HIDDEN), 1 / _HIDDEN, np.float32))

    def rate(self, seconds: float) -> float:
        os.sched_setaffinity(0, self._cpus)
        count = self._weights.shape[1]
        kernel = ExpertKernel(self._cpus, shares_cores=False, hidden=_HIDDEN, top_k=count, max_tokens=1)
        kernel.add_layer(0, *([self._weights[kind][expert] for expert in range(count)] for kind in range(3)))
        call = np.ones((1, _HIDDEN), np.float32), np.arange(count, dtype=np.int32)[None], np.ones((1, count), "f4")
        start, passes = time.perf_counter(), 0
        while not passes or time.perf_counter() - start < seconds:
            kernel.run(0, *call)
            passes += 1
        return passes * count * _EXPERT_BYTES / (time.perf_counter() - start)
