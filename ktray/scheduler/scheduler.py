"""Decides what each step computes. It does no I/O, and it has no phases.

Every sequence has a count of computed tokens chasing its length, and a step hands out one budget of tokens.
That covers chunked prefill, decode and recomputation after a preemption alike.
"""

import itertools
import math
from collections import deque

from ktray.messages.generation import Request
from ktray.messages.pages import PageGrant, PageOrder
from ktray.messages.step import Chunk, StepPlan, TokenSource
from ktray.scheduler.sequence import Sequence


class Scheduler:
    def __init__(self, pages: int, max_tokens: int, max_sequences: int) -> None:
        self._max_tokens, self._max_sequences = max_tokens, max_sequences
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.free_pages = pages  # as of the last grant
        self.preemptions = 0
        self._leaving: list[Sequence] = []  # whose pages go back once no step names them
        self._ordered: dict[int, Sequence] | None = None  # while an order is out
        self._in_flight: deque[tuple[StepPlan, list[Sequence]]] = deque()
        self._numbers = itertools.count()
        self._next_step = 0

    def add(self, request: Request) -> Sequence:
        self.waiting.append(Sequence(next(self._numbers), request))
        return self.waiting[-1]

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence wherever it is. Harmless if it has ended already."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                if sequence not in self._leaving:
                    self._leaving.append(sequence)

    def order_pages(self) -> PageOrder | None:
        """What to send to the KV-cache manager, if anything. One order is out at a time."""
        if self._ordered is not None:
            return None
        self._preempt_if_stuck()
        released = [sequence for sequence in self._leaving if not sequence.steps_in_flight]
        for sequence in released:
            self._leaving.remove(sequence)
            sequence.forget_pages()
        # A preempted sequence holds up the queue behind it until its last step has returned.
        settled = itertools.takewhile(lambda sequence: not sequence.steps_in_flight, self.waiting)
        admitted = itertools.islice(settled, self._max_sequences - len(self.running))
        wanting = [sequence for sequence in (*self.running, *admitted) if sequence.pages_wanted > 0]
        if not released and (not wanting or wanting[0].pages_wanted > self.free_pages):
            return None
        self._ordered = {sequence.number: sequence for sequence in wanting}
        return PageOrder(
            tuple(sequence.number for sequence in released),
            tuple((sequence.number, sequence.pages_wanted) for sequence in wanting),
        )

    def receive_pages(self, grant: PageGrant) -> None:
        assert self._ordered is not None
        for number, pages in grant.pages.items():
            sequence = self._ordered[number]
            sequence.pages.extend(pages)
            if sequence in self.waiting:
                self.waiting.remove(sequence)
                self.running.append(sequence)
        self.free_pages, self._ordered = grant.free, None

    def schedule(self, micro_batches: int = 1) -> StepPlan | None:
        """Decoding sequences go first, so that a long prompt delays a stream by one chunk at most."""
        ready = [sequence for sequence in self.running if sequence.runnable]
        decoding = sorted((s for s in ready if s.uncomputed == 1), key=lambda sequence: sequence.last_step)
        chosen = decoding[: math.ceil(len(decoding) / micro_batches)] + [s for s in ready if s.uncomputed > 1]
        chunks: list[Chunk] = []
        budget, sampled = self._max_tokens, 0
        for sequence in chosen:
            if budget:
                chunk = sequence.take_chunk(min(sequence.runnable, budget), TokenSource(self._next_step, sampled))
                chunks.append(chunk)
                budget -= chunk.size
                sampled += chunk.sampling is not None
        if not chunks:
            return None
        plan = StepPlan(self._next_step, tuple(chunks))
        self._next_step += 1
        self._in_flight.append((plan, chosen[: len(chunks)]))
        return plan

    def finish_step(self, tokens: tuple[int, ...]) -> list[Sequence]:
        """Takes what the oldest step in flight sampled, and returns the sequences that it sampled for."""
        plan, sequences = self._in_flight.popleft()
        for sequence in sequences:
            sequence.steps_in_flight -= 1
        sampled = [sequence for sequence, chunk in zip(sequences, plan.chunks, strict=True) if chunk.sampling]
        for sequence, token in zip(sampled, tokens, strict=True):
            sequence.accept(token)
            if sequence.finish_reason:
                self.remove(sequence)
        return sampled

    def _preempt_if_stuck(self) -> None:
        """The youngest makes way for an older one. The oldest always finishes, since any request fits the pool."""
        if self.free_pages or self._leaving:
            return
        if any(sequence.uncomputed and not sequence.runnable for sequence in self.running[:-1]):
            victim = self.running.pop()
            self.waiting.appendleft(victim)
            self._leaving.append(victim)
            self.preemptions += 1
