"""The devices that a test can be run on."""

import os

import pytest

CPU_AND_GPU = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# "cuda-fa2" is the GPU with its Hopper paths off, as on an RTX 3090.
DEVICES = [*CPU_AND_GPU, pytest.param("cuda-fa2", marks=pytest.mark.gpu)]


def numa_layout(shards):
    """One CPU for each shard, on any machine."""
    cpus = sorted(os.sched_getaffinity(0), reverse=True)
    return ";".join(str(cpus[shard % len(cpus)]) for shard in range(shards))
