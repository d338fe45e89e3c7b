"""Finds the request that keeps bringing workers down, so that it fails and no other.

A failure makes a suspect of each request that the workers were busy with, until it gets past that point. One that is
caught twice is tried while those behind it wait, and is guilty if the workers fail with nothing else to do.
"""

from collections import Counter
from collections.abc import Mapping

from ktray.scheduler.sequence import Sequence

_STRIKES = 2


class Quarantine:
    def __init__(self) -> None:
        self.waiting: list[Sequence] = []  # oldest first
        self._strikes: Counter[Sequence] = Counter()
        self._cleared_at: dict[Sequence, int] = {}  # tokens
        self._on_trial: Sequence | None = None

    def accuse(self, reached: Mapping[Sequence, int]) -> Sequence | None:
        """Takes the tokens up to which each was being computed. Returns the guilty one, if there is one."""
        self._clear()
        for sequence, end in reached.items():
            self._strikes[sequence] += 1
            self._cleared_at[sequence] = max(self._cleared_at.get(sequence, 0), end, sequence.furthest + 1)
        tried, self._on_trial = self._on_trial, None
        return tried if [tried] == [*reached] else None

    def release(self) -> list[Sequence]:
        """Those that may go on now."""
        self._clear()
        if self._on_trial:
            return []
        self._on_trial = next((sequence for sequence in self.waiting if self._strikes[sequence] >= _STRIKES), None)
        if self._on_trial:
            self.waiting.remove(self._on_trial)
            return [self._on_trial]
        released, self.waiting = self.waiting, []
        return released

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        self._forget(sequence)

    def _clear(self) -> None:
        for sequence, end in [*self._cleared_at.items()]:
            if sequence.furthest >= end or sequence.has_ended:
                self._forget(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self._strikes[sequence]
        self._cleared_at.pop(sequence, None)
        if sequence is self._on_trial:
            self._on_trial = None
