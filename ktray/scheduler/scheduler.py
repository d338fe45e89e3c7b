"""Decides what each step computes. It does no I/O, and it has no phases.

Every sequence has a count of computed tokens chasing its length, and a step hands out one budget of tokens.
That covers chunked prefill, decode, cached prefixes and recomputation alike. While streams are decoding, slow
chunks go through the model a run of layers at a time, as the pacer says.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

from ktray.messages.extras import Extra
from ktray.messages.pages import PageOrder
from ktray.messages.step import Chunk, StepPlan, StepResult, TokenSource
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.roster import Roster
from ktray.scheduler.sequence import Sequence

_Chunks = dict[Sequence, Chunk]


@dataclass(frozen=True)
class _Step:
    plan: StepPlan
    sequences: list[Sequence]  # one for each chunk
    has_prompt: bool


class Scheduler:
    def __init__(self, roster: Roster, max_tokens: int, pacer: Pacer) -> None:
        self._roster, self._max_tokens, self._pacer = roster, max_tokens, pacer
        self._in_flight: deque[_Step] = deque()
        # Chunks that are part of the way through the model. A stage has room for one step's, so other prompts wait.
        self._paused: _Chunks = {}
        self._next_layer = 0
        self._owes_oldest = False
        self._next_step = 0

    def in_flight(self) -> dict[Sequence, int]:
        """With the token up to which the steps take each."""
        pairs = (pair for step in self._in_flight for pair in zip(step.sequences, step.plan.chunks, strict=True))
        return {sequence: chunk.end for sequence, chunk in pairs}

    def order_pages(self) -> PageOrder | None:
        return self._roster.order_pages(self._paused)

    def schedule(self, micro_batches: int = 1) -> StepPlan | None:
        """A sequence with one token to compute is a stream, and one with more is a prompt."""
        running = self._roster.running
        if not any(sequence in running for sequence in self._paused):
            self._paused, self._next_layer = {}, 0
        streams = [sequence for sequence in running if sequence.uncomputed == 1]
        prompts = self._prompts()
        if not self._owes_oldest:
            prompts.sort(key=lambda prompt: prompt.uncomputed)
        if not streams:
            self._pacer.forgive()
            # A whole chunk on the first stage would take the shards from a stream's last step on a later one.
            if any(sequence.is_ending for sequence in running):
                return None
            return self._start_prompts(self._paused or self._fill(prompts), self._pacer.layers[self._next_layer :])

        ready = sorted((stream for stream in streams if stream.runnable), key=lambda stream: stream.last_step)
        turn = ready[: math.ceil(len(ready) / micro_batches)]
        if (prompts or self._paused) and not (ready and self._pacer.owes_streams):
            stalled = max((stream.stalled for stream in ready), default=0.0)
            if plan := self._start_mixed(turn, prompts, streams, stalled):
                return plan
            if not stalled:
                return self._start_run(prompts, streams)
        if not turn:
            return None
        chunks = self._fill(turn)
        self._pacer.start_decode(len(chunks) / len(ready))
        return self._start(chunks, self._pacer.layers, has_prompt=False)

    def finish_step(self, result: StepResult) -> list[Sequence]:
        """Takes the result of the oldest step in flight, and returns the sequences that took a token or an error."""
        step = self._in_flight.popleft()
        self._pacer.observe(step.plan, result.cost.seconds, step.has_prompt)
        for sequence in step.sequences:
            sequence.steps_in_flight -= 1
        ends = {sequence: chunk.end for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True)}
        is_whole = (step.plan.layers or self._pacer.layers).stop == self._pacer.layers.stop
        self._roster.finish_step(ends if is_whole else {}, result.cost.seconds)
        sampled = [sequence for sequence, chunk in zip(step.sequences, step.plan.chunks, strict=True) if chunk.sampling]
        unended = [sequence for sequence in sampled if not sequence.has_ended]
        for extra, report in zip(step.plan.extras, result.reports, strict=True):
            step.sequences[extra.chunk].take_report(report)
        for sequence, token in zip(sampled, result.tokens, strict=True):
            sequence.accept(token)
            if sequence.has_ended:
                self._roster.remove(sequence)
        return unended

    def _prompts(self) -> list[Sequence]:
        return [sequence for sequence in self._roster.running if sequence.uncomputed > 1 and sequence.runnable]

    def _fill(self, sequences: list[Sequence]) -> _Chunks:
        return _hand_out({sequence: sequence.runnable for sequence in sequences}, self._max_tokens)

    def _start_mixed(
        self, turn: list[Sequence], prompts: list[Sequence], streams: list[Sequence], stalled: float
    ) -> StepPlan | None:
        """One step for streams and prompts, which reads each expert once for both, if it is quick enough."""
        if self._paused:
            return None
        chunks = self._fill(turn + prompts)
        seconds = self._pacer.whole_seconds(chunks.values())
        if len(chunks) <= len(turn) or not self._pacer.allows(stalled + seconds):
            return None
        for stream in streams:
            stream.stalled += seconds
        return self._start_prompts(chunks, self._pacer.layers)

    def _start_run(self, prompts: list[Sequence], streams: list[Sequence]) -> StepPlan | None:
        """As many layers as the streams may be kept waiting for, with fewer tokens if one layer is too many."""
        chunks = self._fill([*self._paused, *prompts])
        while (tokens := _tokens_in(chunks)) > 1:
            half, quarter = _cut(chunks, tokens // 2), _cut(chunks, max(1, tokens // 4))
            if not self._pacer.should_halve(chunks.values(), half.values(), quarter.values()):
                break
            chunks = half
        if self._paused:  # they cannot grow, but they can lose their last tokens, which no earlier one depends on
            chunks = _cut(self._paused, _tokens_in(chunks))
        for stream in streams:
            stream.stalled = math.inf  # a run may use up all that is allowed
        return self._start_prompts(chunks, self._pacer.start_run(self._next_step, chunks.values(), self._next_layer))

    def _start_prompts(self, chunks: _Chunks, layers: range) -> StepPlan | None:
        """The shortest prompts go first, but if they crowd out the oldest, it goes first in the next chunk."""
        for oldest in self._prompts()[:1] if layers.start == 0 else ():
            is_crowded = oldest not in chunks or 2 * chunks[oldest].size < _tokens_in(chunks)
            self._owes_oldest = is_crowded and not self._owes_oldest
        self._paused, self._next_layer = (chunks, layers.stop) if layers.stop in self._pacer.layers else ({}, 0)
        return self._start(chunks, layers, has_prompt=True) if chunks else None

    def _start(self, chunks: _Chunks, layers: range, has_prompt: bool) -> StepPlan:
        """Chunks count as computed, and sample, only in the step that takes them to the model's end."""
        extras: list[Extra] = []
        if layers.stop in self._pacer.layers:
            chunks = {sequence: replace(chunk, sampling=None) for sequence, chunk in chunks.items()}
        else:
            sampled = 0
            for index, (sequence, chunk) in enumerate(chunks.items()):
                if sequence.has_extras and (extra := sequence.next_extra(index, chunk)):
                    extras.append(extra)
                sequence.advance(chunk, TokenSource(self._next_step, sampled))
                sampled += chunk.sampling is not None
        for sequence in chunks:
            sequence.steps_in_flight += 1
        run = None if layers == self._pacer.layers else layers
        plan = StepPlan(self._next_step, (*chunks.values(),), run, tuple(extras))
        self._next_step += 1
        self._in_flight.append(_Step(plan, [*chunks], has_prompt))
        return plan


def _hand_out(wanted: dict[Sequence, int], budget: int) -> _Chunks:
    """One step's tokens, in this order."""
    chunks = {}
    for sequence, tokens in wanted.items():
        if budget:
            chunks[sequence] = sequence.next_chunk(min(tokens, budget))
            budget -= chunks[sequence].size
    return chunks


def _cut(chunks: _Chunks, tokens: int) -> _Chunks:
    return _hand_out({sequence: chunk.size for sequence, chunk in chunks.items()}, tokens)


def _tokens_in(chunks: _Chunks) -> int:
    return sum(chunk.size for chunk in chunks.values())
