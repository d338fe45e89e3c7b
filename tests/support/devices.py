"""The devices that a test can be run on."""

import os

import pytest

from ktray.experts.split import SplitRates, Splitter

CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# "cuda-fa2" is the GPU with its Hopper paths off, as on an RTX 3090, and "cuda-shards" has two expert shards.
DEVICES = [*CPU_AND_GPU, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda-fa2", "cuda-shards"))]


def numa_layout(shards):
    """One CPU for each shard, on any machine."""
    cpus = sorted(os.sched_getaffinity(0), reverse=True)
    return ";".join(str(cpus[shard % len(cpus)]) for shard in range(shards))


class _EvenSplitter(Splitter):
    def observe(self, tokens, split, shard_seconds):
        """Real times would undo the even split."""


def share_evenly(exchange):
    """Has a GPU take half of the experts that its cache misses. Measured rates might give it none."""
    layers = [*exchange.layers.values()]
    exchange.streamed.set_splitter(layers, _EvenSplitter(SplitRates((4096,), (1.0,), (1.0,)), 0))
    exchange.captured.set_pulls([layer for layer in layers if exchange.captured.can_pull(layer)], 0.5)
