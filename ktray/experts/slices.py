"""How experts are divided among NUMA nodes: each holds a slice of every expert's intermediate dimension.

So every node has the same share of the work whichever experts a token picks, and the partial results add up.
"""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ktray.weights.quant import COLUMN_MULTIPLE
from ktray.weights.weight import Weight


class Expert(NamedTuple):
    gate: Weight  # [width, hidden]
    up: Weight  # [width, hidden]
    down: Weight  # [hidden, width]

    @property
    def size(self) -> int:
        return sum(weight.nbytes for weight in self)


class SliceFile(NamedTuple):
    """How another process on the host finds a shard's copies."""

    path: str


def slice_expert(expert: Expert, number: int, shard: int, shards: int) -> Expert:
    """Whole blocks, perhaps none. The shards that get a block more rotate with the expert's number."""
    unit = math.lcm(expert.down.type.block_size, COLUMN_MULTIPLE)
    each, remainder = divmod(expert.down.shape[1] // unit, shards)
    place = (shard + number) % shards
    start, stop = (unit * (i * each + min(i, remainder)) for i in (place, place + 1))
    return Expert(expert.gate[start:stop], expert.up[start:stop], expert.down.columns(start, stop))


def copy_experts(experts: Sequence[Expert]) -> list[Expert]:
    """Linux puts a page on the node of the thread that first touches it, which needs no `mbind`."""
    memory = mmap.mmap(-1, max(1, sum(expert.size for expert in experts)), flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    free = np.frombuffer(memory, np.uint8)

    def copy(weight: Weight) -> Weight:
        nonlocal free
        place, free = free[: weight.nbytes], free[weight.nbytes :]
        return weight.copy_to(place)

    return [Expert(*map(copy, expert)) for expert in experts]
