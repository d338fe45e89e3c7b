"""Measures how fast the CPUs read memory, which is what limits decoding, without a model. Imports no torch."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from ktray.experts.kernel import ExpertKernel
from ktray.weights.weight import Weight

_HIDDEN = 1024  # and the width, so that all three matrices have one shape
_EXPERT_BYTES = 3 * _HIDDEN * _HIDDEN * 4
# Several times the last-level cache that so many cores may have.
_LEAST_BYTES, _BYTES_PER_CPU, _MOST_BYTES = 768 << 20, 64 << 20, 3 << 30


def measure_bandwidth(nodes: Sequence[Sequence[int]], memory_bytes: int, seconds: float = 1.0) -> float:
    """Bytes a second in all, with a thread on each CPU and every node reading its own memory at the same time.

    Takes about `memory_bytes` at most.
    """
    with ThreadPoolExecutor(len(nodes)) as pool:
        kernels = list(pool.map(partial(_filled_kernel, most_bytes=memory_bytes // len(nodes)), nodes))
        return sum(pool.map(partial(ExpertKernel.read_bandwidth, seconds=seconds), kernels))


def _filled_kernel(cpus: Sequence[int], most_bytes: int) -> ExpertKernel:
    """Moves the calling thread to `cpus`, so that the weights lie on their node."""
    os.sched_setaffinity(0, cpus)
    size = min(max(_LEAST_BYTES, len(cpus) * _BYTES_PER_CPU), _MOST_BYTES, most_bytes)
    count = max(1, size // _EXPERT_BYTES)
    weights = Weight.from_floats(np.ones((3, count, _HIDDEN, _HIDDEN), np.float32))
    kernel = ExpertKernel(cpus, shares_cores=False, hidden=_HIDDEN, top_k=1, max_tokens=1)
    kernel.add_layer(0, *([weights[kind][expert] for expert in range(count)] for kind in range(3)))
    return kernel
