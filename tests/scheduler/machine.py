"""The scheduler and the KV-cache manager, with stand-ins for the stages, the disk and the clock."""

import itertools
from collections import defaultdict, deque

import numpy as np
import pytest

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.kvcache.manager import PageManager
from ktray.kvcache.tiers import TierPlan
from ktray.messages.extras import Report
from ktray.messages.generation import Request
from ktray.messages.step import StepCost, StepResult, TokenSource
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.roster import Roster
from ktray.scheduler.scheduler import Scheduler
from ktray.scheduler.sequence import Sequence
from tests.scheduler.storage import Storage, first_cell, kv_of, next_cell

LAYERS = range(20)
MAX_STALL = 0.5
TURN = 4 * MAX_STALL
NO_TIERS = TierPlan()


def next_token(cell):
    return cell[1] % 50


def expected_tokens(request):
    tokens, cell = list(request.prompt), kv_of(request.cache_salt, request.prompt)[-1]
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(cell))
        cell = next_cell(cell, tokens[-1])
        if tokens[-1] in request.stop_tokens:
            break
    return tokens


class Machine:
    """Steps and copies run late, and a step checks all of its history as it reads it back from the pages."""

    def __init__(self, pages, max_tokens=32, max_sequences=4, depth=2, host_expert_layers=LAYERS, tiers=NO_TIERS):
        self.pages, self.tiers, self.pacer = pages, tiers, Pacer(len(LAYERS), host_expert_layers, MAX_STALL)
        self.roster, self.manager = Roster(pages, max_sequences, TURN), PageManager(pages, tiers)
        self.scheduler = Scheduler(self.roster, max_tokens, self.pacer)
        self.max_tokens, self.max_sequences, self.depth = max_tokens, max_sequences, depth
        self.steps, self.orders, self.sampled, self.plans = deque(), deque(), {}, []
        self.storage, self.audits = Storage(), False
        self.layer_seconds = lambda layer, chunks: 0.001
        self.now, self.seconds, self.token_times = 0.0, {}, defaultdict(list)
        self.computed = defaultdict(int)  # tokens, by sequence
        self.scored = defaultdict(list)  # (position, token), by sequence
        self._kept = self._grant = None
        self._numbers = itertools.count()
        self._unreported = {}  # copies, by number
        self.stuck = set()  # the kinds of copy that never end

    def add(self, request):
        self.storage.learn(request.cache_salt, expected_tokens(request))
        self.roster.add(sequence := Sequence(next(self._numbers), request))
        return sequence

    def start(self, micro_batches=1):
        while len(self.steps) < self.depth and (plan := self.scheduler.schedule(micro_batches)):
            assert sum(chunk.size for chunk in plan.chunks) <= self.max_tokens
            assert len(plan.chunks) <= self.max_sequences
            assert all(plan.step - self.depth < source for source in plan.source_steps)
            self.steps.append(plan)
            self.plans.append(plan)
        if order := self.scheduler.order_pages():
            named = {sequence.number for step in self.scheduler._in_flight for sequence in step.sequences}
            assert named.isdisjoint(order.releases)
            self.orders.append(order)

    def fill(self):
        """The manager has dealt with the order, but its answer is still on the way."""
        if self.orders and not self._grant:
            self._grant = self.manager.fill(self.orders[0])
            for copied in self.orders[0].copied:
                del self._unreported[copied.number]
            self._unreported |= {copy.number: copy for copy in self._grant.copies}
            if self.audits:
                self.storage.audit(self.manager, self._unreported.values())

    def grant(self):
        self.fill()
        if self.orders:
            self.orders.popleft()
            grant, self._grant = self._grant, None
            self.roster.receive_pages(grant)
            for copy in grant.copies:
                self.storage.start(copy)

    def copy(self, index=0):
        if moving := self._moving():
            self.roster.finish_copy(self.storage.finish(moving[index % len(moving)]))

    def finish(self):
        if not self.steps:
            return
        plan, sampled = self.steps.popleft(), []
        layers = plan.layers_among(LAYERS)
        self._follow_residual(plan, layers)
        for sequence, chunk in zip(self.scheduler._in_flight[0].sequences, plan.chunks, strict=True):
            cell = self._compute(sequence, chunk, is_whole=layers.stop == LAYERS.stop)
            if chunk.sampling:
                assert layers.stop == LAYERS.stop
                sampled.append(next_token(cell))
        for extra in plan.extras:
            chunk, sequence = plan.chunks[extra.chunk], self.scheduler._in_flight[0].sequences[extra.chunk]
            assert layers.stop == LAYERS.stop
            assert 0 <= extra.first_row <= chunk.size - len(extra.targets)
            self.scored[sequence] += enumerate(extra.targets, chunk.start + extra.first_row + 1)
        self.sampled[plan.step] = tuple(sampled)
        self.seconds[plan.step] = seconds = sum(self.layer_seconds(layer, plan.chunks) for layer in layers)
        self.now += seconds
        reports = tuple(Report(prompt_logprobs=np.zeros((len(extra.targets), 1))) for extra in plan.extras)
        result = StepResult(tuple(sampled), StepCost(seconds), reports)
        for sequence in self.scheduler.finish_step(result):
            self.token_times[sequence].append(self.now)

    def crash(self, loses_kv, loses_manager):
        """Steps in flight tear what they were to write. A manager that lives has dealt with the last order."""
        self.fill()
        for chunk in (chunk for plan in self.steps for chunk in plan.chunks):
            for index in range(chunk.start, chunk.end):
                self.storage.write(chunk.pages[index // PAGE_SIZE], index % PAGE_SIZE, None)
        if loses_kv:
            self.storage.pages, self.storage.slots = {}, {}
        sequences = [*self.roster.running, *self.roster.waiting]
        held = [sequence.rewind() for sequence in sequences]
        self.manager = PageManager(self.pages, self.tiers) if loses_manager else self.manager
        self.manager.restart(None if loses_kv else held)
        self.steps, self.orders, self._grant, self._unreported, self.storage.copies = deque(), deque(), None, {}, []
        self.pacer.forgive()
        self.roster = Roster(self.pages, self.max_sequences, TURN)
        self.scheduler = Scheduler(self.roster, self.max_tokens, self.pacer)
        for sequence in sequences:
            self.roster.add(sequence)

    def run_until(self, done, micro_batches=1):
        for _ in range(100_000):
            self.start(micro_batches)
            if done():
                return
            self.grant()
            self.copy()
            self.finish()
        pytest.fail("the scheduler does not get there")

    def drain(self, micro_batches=1):
        self.run_until(lambda: not (self.steps or self.orders or self._moving()), micro_batches)

    def answer(self, request):
        sequence = self.add(request)
        self.drain()
        assert sequence.tokens == expected_tokens(request)
        return sequence

    def measure(self):
        """Lets the scheduler see what a full chunk takes."""
        self.answer(Request((0,) * self.max_tokens, 1))
        self.plans.clear()

    def _moving(self):
        return [index for index, (copy, _) in enumerate(self.storage.copies) if copy.kind not in self.stuck]

    def _compute(self, sequence, chunk, is_whole):
        """KV that has not been through every layer is torn."""
        assert len(chunk.pages) == pages_for(chunk.end)
        cell = first_cell(sequence.request.cache_salt)
        for index in range(chunk.start):
            stored = self.storage.pages[chunk.pages[index // PAGE_SIZE]][index % PAGE_SIZE]
            assert stored == next_cell(cell, stored[0])
            assert sequence.tokens[index : index + 1] in ([stored[0]], [])
            cell = stored
        source = chunk.tokens
        tokens = [self.sampled[source.step][source.row]] if isinstance(source, TokenSource) else source
        for index, token in enumerate(tokens, chunk.start):
            cell = next_cell(cell, token)
            self.storage.write(chunk.pages[index // PAGE_SIZE], index % PAGE_SIZE, cell if is_whole else None)
        self.computed[sequence] += chunk.size * is_whole
        return cell

    def _follow_residual(self, plan, layers):
        """A run of layers must go on with the first of the rows, and from the layer, where the latest one stopped."""
        if layers != LAYERS:
            rows = [(chunk.pages[0], *row) for chunk in plan.chunks for row in enumerate(chunk.tokens, chunk.start)]
            if layers.start:
                assert (self._kept[0][: len(rows)], self._kept[1]) == (rows, layers.start)
            self._kept = rows, layers.stop
