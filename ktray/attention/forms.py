"""Chooses the faster form of latent attention for each sequence of a step. Imports no torch.

The absorbed form moves each query into the latent space, where it costs 1088 products for every token that it sees.
The expanded form costs 320, but first turns the whole context into keys and values, again for every chunk.
KTRAY_MLA_FORM=absorbed or expanded overrides the choice.
"""

import itertools
import os
from dataclasses import dataclass

import numpy as np

from ktray.attention.spec import MlaSpec
from ktray.attention.workspace import EXPANDED_BLOCK_ROWS, EXPANDED_HEAD_SIZES
from ktray.errors import KtrayError
from ktray.messages.step import Batch

# Check these with benchmarks/mla_forms.py. The first two are multiples of what it takes to expand one token.
_ABSORBING_A_TOKEN = 4
_DECODING_THE_WEIGHTS = 512
_FLASHINFER_SPEED = 2.5  # of its absorbed kernel, whose Hopper instructions the expanded form does without


@dataclass(frozen=True)
class ExpandedSequence:
    rows: slice  # among the step's tokens
    index: int  # among the sequences of `Split.batch`


@dataclass(frozen=True)
class Split:
    batch: Batch  # reordered, with the absorbed sequences first
    absorbed_rows: list[slice]  # among the step's tokens
    expanded: list[ExpandedSequence]


class FormChooser:
    def __init__(self, spec: MlaSpec, multiprocessors: int, flashinfer: bool) -> None:
        self._spec, self._multiprocessors = spec, multiprocessors
        self._absorbed_speed = _FLASHINFER_SPEED if flashinfer else 1.0
        self._forced = os.environ.get("KTRAY_MLA_FORM")
        if self._forced and self._forced not in ("absorbed", "expanded"):
            raise KtrayError(f"KTRAY_MLA_FORM is {self._forced!r}; use absorbed or expanded, or unset it")

    def split(self, batch: Batch) -> Split | None:
        """None if every sequence takes the absorbed form."""
        expands = np.full(len(batch.lengths), self._forced == "expanded") if self._forced else self._pays(batch)
        return _split_batch(batch, expands) if expands.any() else None

    def _pays(self, batch: Batch) -> np.ndarray:
        """Whether expanding does, for each sequence. Costs are one head's products."""
        spec, width = self._spec, sum(EXPANDED_HEAD_SIZES)
        tokens, lengths = np.diff(batch.query_offsets).astype(np.float64), batch.lengths.astype(np.float64)
        token, seen = spec.rank * width, lengths - tokens / 2
        absorbed = tokens * (_ABSORBING_A_TOKEN * token + seen * (2 * spec.rank + spec.rope_dim) / self._absorbed_speed)
        # The expanded form never shares a context out, so a short chunk leaves multiprocessors idle.
        waves = np.ceil(spec.heads * np.ceil(tokens / EXPANDED_BLOCK_ROWS) / self._multiprocessors)
        rows = waves * self._multiprocessors * EXPANDED_BLOCK_ROWS / spec.heads
        return (lengths + _DECODING_THE_WEIGHTS) * token + rows * seen * (width + spec.rope_dim) < absorbed


def _split_batch(batch: Batch, expands: np.ndarray) -> Split:
    """`expands` has a bool for each sequence."""
    order, absorbed = np.argsort(expands, kind="stable"), int((~expands).sum())
    rows = [slice(*ends) for ends in itertools.pairwise(batch.query_offsets.tolist())]
    tables = [slice(*ends) for ends in itertools.pairwise(batch.page_offsets.tolist())]

    def reordered(values: np.ndarray, parts: list[slice]) -> np.ndarray:
        return np.concatenate([values[parts[i]] for i in order])

    def reordered_offsets(offsets: np.ndarray) -> np.ndarray:
        return np.cumsum([0, *np.diff(offsets)[order]], dtype=np.int32)

    absorbed_rows: list[slice] = []
    for i in order[:absorbed]:
        follows = absorbed_rows and absorbed_rows[-1].stop == rows[i].start
        absorbed_rows.append(slice(absorbed_rows.pop().start, rows[i].stop) if follows else rows[i])
    return Split(
        Batch(
            query_offsets=reordered_offsets(batch.query_offsets),
            lengths=batch.lengths[order],
            page_offsets=reordered_offsets(batch.page_offsets),
            pages=reordered(batch.pages, tables),
            positions=reordered(batch.positions, rows),
            slots=reordered(batch.slots, rows),
        ),
        absorbed_rows,
        [ExpandedSequence(rows[order[index]], index) for index in range(absorbed, len(order))],
    )
