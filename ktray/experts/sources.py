"""Where experts lie in host memory, and the copies that put them into slots on a GPU. Imports no torch.

A bank of slots is one array for gate, one for up, and one for each shard's piece of down. So every part of an
expert is contiguous on both sides, and neighbouring experts in a file move as one copy.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ktray.experts.slices import Expert, SliceFile, piece_bounds
from ktray.ops.routing import Routing
from ktray.weights.quant import QuantType

STREAM_BUFFERS = 6  # on the GPU, that streamed experts pass through
BOUNCE_BUFFERS, BOUNCE_BYTES = 2, 32 << 20  # pinned, for copies from memory that is not

Copy = Sequence[int]  # the address on the GPU, the address on the host, and the size


@dataclass(frozen=True)
class GpuShare:
    """What the plan lets a GPU stage do with its experts in host memory."""

    routing: Routing
    pieces: int  # in which each is held
    cached_experts: int  # of each layer
    stream_bytes: int  # of all its buffers
    pinned_layers: int  # counting from its first
    captured_tokens: int

    @property
    def computes(self) -> bool:
        return bool(self.cached_experts or self.stream_bytes)


class MatrixShape(NamedTuple):
    type: QuantType
    rows: int
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.type.row_bytes(self.columns)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class SlotShape:
    """The experts of a layer, as held by so many shards. Their parts are gate, up and down of each piece in turn."""

    matrices: tuple[MatrixShape, ...]  # gate, up and the pieces of down
    pieces: tuple[tuple[int, int], ...]  # those that are not empty

    @classmethod
    def of(cls, expert: Expert, shards: int) -> "SlotShape":
        pieces = tuple((start, stop) for start, stop in piece_bounds(expert, shards) if start < stop)
        gate, up, down = (MatrixShape(weight.type, *weight.shape) for weight in expert)
        return cls((gate, up, *(down._replace(columns=stop - start) for start, stop in pieces)), pieces)

    @cached_property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    def targets(self, address: int, slots: int) -> np.ndarray:
        """For a bank at `address`, [parts, 3]: each part's address in slot 0, its step to the next, and its size."""
        starts = address + slots * np.cumsum([0, *(matrix.size for matrix in self.matrices)])
        parts = []
        for piece, (start, stop) in enumerate(self.pieces):
            for index, matrix in enumerate(self.matrices[:2]):
                parts.append((starts[index] + start * matrix.row_bytes, matrix.size, (stop - start) * matrix.row_bytes))
            down = self.matrices[2 + piece]
            parts.append((starts[2 + piece], down.size, down.size))
        return np.array(parts, np.int64)


class Sources:
    """Keeps the shards' copies mapped while their addresses are in use."""

    def __init__(self, files: Sequence[SliceFile | None]) -> None:
        """One for each shard. Raises `OSError` if this process cannot reach their memory."""
        self._copies = [(file.map(), file.offsets) for file in files if file]

    def has_copies(self, layer: int) -> bool:
        """Otherwise the layer is read from the model's file."""
        return bool(self._copies) and layer in self._copies[0][1]

    def addresses(self, layer: int, experts: Sequence[Expert], shape: SlotShape) -> np.ndarray:
        """[experts, parts]."""
        if not self.has_copies(layer):
            return np.array([[weight.data.ctypes.data for weight in expert] for expert in experts], np.int64)
        by_shard = np.stack([memory.ctypes.data + offsets[layer] for memory, offsets in self._copies])
        numbers = np.arange(len(experts))
        return np.hstack([by_shard[(piece - numbers) % len(by_shard), numbers] for piece in range(len(shape.pieces))])


def plan_copies(sources: np.ndarray, targets: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """[copies, 3]: to, from and size. `sources` has a row for each of `slots`."""
    to = (targets[:, :1] + targets[:, 1:2] * slots).ravel()
    start, size = sources.T.ravel(), np.repeat(targets[:, 2], len(slots))
    follows = (np.diff(to) == size[:-1]) & (np.diff(start) == size[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.stack([to[firsts], start[firsts], np.add.reduceat(size, firsts)], axis=1)


def fill_buffers(copies: Sequence[Copy], capacity: int) -> Iterator[list[Copy]]:
    """The copies that go through each buffer. One that does not fit is cut, and its rest begins the next."""
    batch: list[Copy] = []
    room = capacity
    for to, start, size in copies:
        while size:
            taken = min(size, room)
            batch.append((to, start, taken))
            to, start, size, room = to + taken, start + taken, size - taken, room - taken
            if not room:
                yield batch
                batch, room = [], capacity
    if batch:
        yield batch


def page_spans(layers: Iterable[tuple[np.ndarray, np.ndarray]]) -> list[tuple[int, int]]:
    """The runs of whole pages under each pair of sources and targets. No two touch, so no copy crosses an end."""
    bounds = [(sources.ravel(), (sources + targets[:, 2]).ravel()) for sources, targets in layers]
    starts, ends = (np.sort(np.concatenate(side)) for side in zip(*bounds, strict=True))
    starts, ends = starts - starts % mmap.PAGESIZE, ends + -ends % mmap.PAGESIZE
    gaps = starts[1:] > ends[:-1]
    return [*zip(starts[np.r_[True, gaps]].tolist(), ends[np.r_[gaps, True]].tolist(), strict=True)]
