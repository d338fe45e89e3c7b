"""The chunks of warm-up steps, and the arrays that attention needs for any step's chunks."""

import itertools
from array import array
from collections.abc import Sequence

import numpy as np

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.messages.step import Batch, Chunk
from ktray.planner.plan import DeploymentPlan


def largest_step(plan: DeploymentPlan) -> list[Chunk]:
    """For warm-up, when no request exists yet and so any page may be written."""
    tokens = min(plan.max_tokens, plan.context_length)
    return [Chunk((0,) * tokens, 0, array("i", range(pages_for(tokens))), None)]


def captured_steps(plan: DeploymentPlan) -> list[list[Chunk]]:
    """For warm-up too. The largest comes first, so that the others can reuse its memory."""
    sizes = range(plan.captured_sequences, 0, -1)
    return [[Chunk((0,), 0, array("i", [page]), None) for page in range(size)] for size in sizes]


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
