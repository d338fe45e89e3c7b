"""Which sequences have pages and which wait: the engine's side of its dealings with the KV-cache manager.

Age decides, with one exception, so that a request that takes most of the pool does not starve short ones. These pass
others in the queue, and where the two kinds cannot run together, they take turns. Losing its pages costs a sequence
little, as it finds them again in the cache.
"""

import bisect
import itertools
import math
from collections.abc import Container, Mapping
from operator import attrgetter

from ktray.messages.copies import Copied
from ktray.messages.pages import CacheStats, PageGrant, PageOrder
from ktray.scheduler.sequence import Sequence

_LONG, _SHORT = 1 / 2, 1 / 4  # shares of the pool: more than the one, and at most the other
_AGE = attrgetter("number")


class Roster:
    """Its clock is the time that steps have taken."""

    def __init__(self, pages: int, max_sequences: int, turn_seconds: float) -> None:
        self._pages, self._max_sequences, self._turn = pages, max_sequences, turn_seconds
        self.running: list[Sequence] = []  # both oldest first
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        # As of the last grant.
        self.free_pages, self.cache = pages, CacheStats()
        self._more_coming = False
        self._declined: dict[int, int] = {}

        self._open: dict[int, Sequence] = {}  # those that the manager knows
        self._leaving: list[Sequence] = []  # whose pages go back once no step names them
        self._copied: list[Copied] = []
        self._ordered: dict[int, int] | None = None  # the wants, while an order is out
        self._now = 0.0

    def add(self, sequence: Sequence) -> None:
        sequence.since = self._now
        bisect.insort(self.waiting, sequence, key=_AGE)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Harmless if it has ended already."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                if sequence.number in self._open and sequence not in self._leaving:
                    self._leaving.append(sequence)

    def finish_step(self, ends: Mapping[Sequence, int], seconds: float) -> None:
        """A turn counts from the first token that was never computed before, and lasts at least as long as it took
        to get back there. So every sequence finishes, even if no tier keeps its pages."""
        for sequence, end in ends.items():
            if end > sequence.furthest and sequence.turn_ends == math.inf:
                sequence.turn_ends = self._now + max(self._turn, self._now - sequence.since)
            sequence.store(end)
        self._now += seconds

    def finish_copy(self, copied: Copied) -> None:
        self._copied.append(copied)

    def order_pages(self, paused: Container[Sequence]) -> PageOrder | None:
        """What to send to the manager, if anything. One order is out at a time. Later steps will name the `paused`."""
        if self._ordered is not None:
            return None
        if victim := self._victim():
            self.remove(victim)
            self.add(victim)
            self.preemptions += 1
        released = [sequence for sequence in self._leaving if not sequence.steps_in_flight and sequence not in paused]
        news = released or self._copied or any(sequence.may_be_awaited for sequence in self._open.values())
        if not news and self._wants() in ({}, self._declined):
            return None

        commits = tuple(filter(None, (sequence.commit() for sequence in self._open.values())))
        for sequence in released:
            self._leaving.remove(sequence)
            self._open.pop(sequence.number).forget_pages()
        self._ordered = self._wants()
        unknown = [sequence for sequence in self._admissible() if sequence.number not in self._open]
        self._open |= {sequence.number: sequence for sequence in unknown}
        copied, self._copied = tuple(self._copied), []
        openings = tuple(sequence.open() for sequence in unknown)
        return PageOrder(copied, commits, tuple(map(_AGE, released)), openings, tuple(self._ordered.items()))

    def receive_pages(self, grant: PageGrant) -> None:
        assert self._ordered is not None
        for number, pages in grant.pages.items():
            sequence = self._open[number]
            sequence.pages.extend(pages)
            if sequence in self.waiting:
                self.waiting.remove(sequence)
                bisect.insort(self.running, sequence, key=_AGE)
                sequence.since, sequence.turn_ends = self._now, math.inf
        for number, span in grant.spans.items():
            self._open[number].enter(span)
        self._declined = {number: count for number, count in self._ordered.items() if number not in grant.pages}
        self.free_pages, self._more_coming, self.cache, self._ordered = grant.free, grant.more_coming, grant.stats, None

    def _wants(self) -> dict[int, int]:
        sequences = (*self.running, *self._admissible())
        return {sequence.number: count for sequence in sequences if (count := sequence.pages_wanted) > 0}

    def _admissible(self) -> list[Sequence]:
        """A preempted sequence holds up the queue behind it until its pages have gone back."""
        room = self._max_sequences - len(self.running)
        if not room:
            return []
        ready = itertools.islice((sequence for sequence in self._queue() if sequence.is_ready), room)
        return [*itertools.takewhile(lambda other: other not in self._leaving, ready)]

    def _queue(self) -> list[Sequence]:
        if not self.waiting or self._is_due(self.waiting[0]):
            return self.waiting
        return sorted(self.waiting, key=lambda sequence: not self._is_short(sequence))

    def _is_due(self, sequence: Sequence) -> bool:
        """Whether it has waited for a turn, and only younger ones are in its way."""
        older = [len(other.pages) for other in self.running if other.number < sequence.number]
        has_room = len(older) < self._max_sequences and sum(older) + sequence.pages_needed <= self._pages
        return has_room and self._now >= sequence.since + self._turn

    def _is_short(self, sequence: Sequence) -> bool:
        return sequence.pages_needed <= _SHORT * self._pages

    def _victim(self) -> Sequence | None:
        """One at a time, since shared pages make it hard to tell how many it frees."""
        if self._leaving or self._more_coming:
            return None
        stuck = [] if self.free_pages else [sequence for sequence in self.running if sequence.lacks_pages]
        if stuck and stuck[0] is not self.running[-1]:
            return self.running[-1]
        served = [sequence for sequence in self.running if self._now >= sequence.turn_ends]
        is_full = len(self.running) == self._max_sequences

        def blocked(queue: list[Sequence]) -> list[Sequence]:
            return [sequence for sequence in queue[:1] if is_full or sequence.number in self._declined]

        for first in blocked(self.waiting):
            # A short request was passed only while its guide was opened, which is no reason to pause a stream.
            is_owed = first.number in self._declined or not self._is_short(first)
            if is_owed and self._is_due(first) and served and served[-1].number > first.number:
                return served[-1]
        for long in (sequence for sequence in served if len(sequence.pages) > _LONG * self._pages):
            if any(map(self._is_short, stuck + blocked(self._queue()))):
                return long
        return None
