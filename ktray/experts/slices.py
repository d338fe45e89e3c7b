"""How experts are divided among NUMA nodes: each holds a slice of every expert's intermediate dimension.

So every node has the same share of the work whichever experts a token picks, and the partial results add up.
"""

import contextlib
import itertools
import math
import mmap
import os
import secrets
import weakref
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


def piece_bounds(expert: Expert, shards: int) -> list[tuple[int, int]]:
    """Where the intermediate dimension is cut: into whole blocks, so the last pieces may be empty."""
    unit = math.lcm(expert.down.type.block_size, COLUMN_MULTIPLE)
    each, remainder = divmod(expert.down.shape[1] // unit, shards)
    return [*itertools.pairwise(unit * (i * each + min(i, remainder)) for i in range(shards + 1))]


def slice_expert(expert: Expert, number: int, shard: int, shards: int) -> Expert:
    """The pieces rotate with the expert's number, so that each shard gets the larger ones as often."""
    start, stop = piece_bounds(expert, shards)[(shard + number) % shards]
    return Expert(expert.gate[start:stop], expert.up[start:stop], expert.down.columns(start, stop))


class SliceFile(NamedTuple):
    """How another process on the host finds a shard's copies."""

    path: str
    name: str  # unique, since the path may mean something else to that process
    offsets: dict[int, np.ndarray]  # for each layer, [experts, 3]: where the slices of gate, up and down begin

    def open(self) -> int:
        """A descriptor. Raises `OSError` if this process cannot reach the file."""
        if self.name not in os.readlink(self.path):
            raise OSError(f"{self.path} is not the shard's memory")
        return os.open(self.path, os.O_RDWR)

    def map(self) -> np.ndarray:
        """Its bytes. Nobody writes to them, but the mapping is writable because every driver can pin such memory."""
        with open(self.open(), "r+b") as file:
            return np.frombuffer(memoryview(mmap.mmap(file.fileno(), 0)).toreadonly(), np.uint8)

    def through(self, descriptor: int) -> "SliceFile":
        """The same, by way of this process."""
        return self._replace(path=f"/proc/{os.getpid()}/fd/{descriptor}")


class SliceMemory:
    """A shard's copies, in memory that a stage can map to stream from.

    It is a file of no file system, so the size of /dev/shm does not limit it, and it cannot outlive its users.
    """

    def __init__(self, most_bytes: int) -> None:
        """Only what is written takes memory."""
        self._name = f"ktray-experts-{secrets.token_hex(8)}"
        self._descriptor = os.memfd_create(self._name)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, most_bytes)
        mapping = mmap.mmap(self._descriptor, most_bytes)
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._bytes, self._used = np.frombuffer(mapping, np.uint8), 0
        self._unfinished: list[list[int]] = []
        self._offsets: dict[int, np.ndarray] = {}

    def copy(self, experts: Sequence[Expert]) -> list[Expert]:
        """Linux puts the pages on the calling thread's NUMA node, as long as that has free memory.

        All the gates come first, then the ups and the downs, so that neighbouring experts go to a GPU in one copy each.
        """
        gates, ups, downs = ([*map(self._copy, weights)] for weights in zip(*experts, strict=True))
        copies = [*zip(gates, ups, downs, strict=True)]
        self._unfinished += [[start for start, _ in parts] for parts in copies]
        return [Expert(*(weight for _, weight in parts)) for parts in copies]

    def finish_layer(self, layer: int) -> None:
        if self._unfinished:
            self._offsets[layer], self._unfinished = np.array(self._unfinished), []

    def file(self) -> SliceFile:
        return SliceFile("", self._name, self._offsets).through(self._descriptor)

    def _copy(self, weight: Weight) -> tuple[int, Weight]:
        start, self._used = self._used, self._used + weight.nbytes
        return start, weight.copy_to(self._bytes[start : self._used])


class InheritedSlices:
    """The copies of a shard that died. Its successor reads no weight, and a GPU streams on from the same pages."""

    def __init__(self, file: SliceFile) -> None:
        descriptor = file.open()
        weakref.finalize(self, os.close, descriptor)
        self.file = file.through(descriptor)
        self._bytes = self.file.map()

    def find(self, layer: int, first: int, slices: Sequence[Expert]) -> list[Expert]:
        """The copies of a layer's `slices`, which begin with expert number `first`."""
        starts = self.file.offsets[layer][first : first + len(slices)].tolist()
        return [Expert(*map(self._view, expert, own)) for expert, own in zip(slices, starts, strict=True)]

    def _view(self, weight: Weight, start: int) -> Weight:
        memory, (rows, columns) = self._bytes[start : start + weight.nbytes], weight.shape
        memory[:: mmap.PAGESIZE].sum()  # maps its pages now, instead of while a token waits
        return Weight(weight.type, memory.reshape(rows, weight.type.row_bytes(columns)))
