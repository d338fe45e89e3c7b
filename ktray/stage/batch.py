"""Turns a step's chunks into the arrays that attention needs."""

import itertools
from collections.abc import Sequence

import numpy as np

from ktray.attention.spec import PAGE_SIZE
from ktray.messages.step import Batch, Chunk


def make_batch(chunks: Sequence[Chunk]) -> Batch:
    positions: list[int] = []
    slots: list[int] = []
    for chunk in chunks:
        span = range(chunk.start, chunk.end)
        positions += span
        slots += [chunk.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE for position in span]
    return Batch(
        query_offsets=np.array([0, *itertools.accumulate(chunk.size for chunk in chunks)], np.int32),
        lengths=np.array([chunk.end for chunk in chunks], np.int32),
        page_offsets=np.array([0, *itertools.accumulate(len(chunk.pages) for chunk in chunks)], np.int32),
        pages=np.concatenate([np.frombuffer(chunk.pages, np.int32) for chunk in chunks]),
        positions=np.array(positions, np.int32),
        slots=np.array(slots, np.int32),
    )
