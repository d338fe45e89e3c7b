"""A scheduler with stand-ins for the stages, the KV-cache manager and the clock."""

from collections import defaultdict, deque

import pytest

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.kvcache.pool import PagePool
from ktray.messages.generation import Request
from ktray.messages.step import StepCost, StepResult, TokenSource
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.scheduler import Scheduler

LAYERS = range(20)
MAX_STALL = 0.5


def next_token(history):
    return hash(tuple(history)) % 50


def expected_tokens(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_tokens:
            break
    return tokens


class Machine:
    """Steps run late and read their history back from the pages, so any page mistake changes a token."""

    def __init__(self, pages, max_tokens=32, max_sequences=4, depth=2, host_expert_layers=LAYERS):
        pacer = Pacer(len(LAYERS), host_expert_layers, MAX_STALL)
        self.scheduler, self.pool = Scheduler(pages, max_tokens, max_sequences, pacer), PagePool(pages)
        self.max_tokens, self.max_sequences, self.depth = max_tokens, max_sequences, depth
        self.steps, self.orders, self.slots, self.sampled, self.plans = deque(), deque(), {}, {}, []
        self.layer_seconds = lambda layer, chunks: 0.001
        self.now, self.seconds, self.token_times = 0.0, {}, defaultdict(list)
        self._kept = None

    def start(self, micro_batches=1):
        while len(self.steps) < self.depth and (plan := self.scheduler.schedule(micro_batches)):
            assert sum(chunk.size for chunk in plan.chunks) <= self.max_tokens
            assert len(plan.chunks) <= self.max_sequences
            assert all(plan.step - self.depth < source for source in plan.source_steps)
            self.steps.append(plan)
            self.plans.append(plan)
        if order := self.scheduler.order_pages():
            named = {page for plan in self.steps for chunk in plan.chunks for page in chunk.pages}
            assert not any(named & set(self.pool._held.get(owner, ())) for owner in order.releases)
            self.orders.append(order)

    def grant(self):
        if self.orders:
            self.scheduler.receive_pages(self.pool.fill(self.orders.popleft()))

    def finish(self):
        if not self.steps:
            return
        plan, sampled = self.steps.popleft(), []
        layers = plan.layers_among(LAYERS)
        self._follow_residual(plan, layers)
        for chunk in plan.chunks:
            assert len(chunk.pages) == pages_for(chunk.end)
            source = chunk.tokens
            tokens = [self.sampled[source.step][source.row]] if isinstance(source, TokenSource) else source
            slots = [(chunk.pages[i // PAGE_SIZE], i % PAGE_SIZE) for i in range(chunk.end)]
            self.slots.update(zip(slots[chunk.start :], tokens, strict=True))
            if chunk.sampling:
                assert layers.stop == LAYERS.stop
                sampled.append(next_token(self.slots[slot] for slot in slots))
        self.sampled[plan.step] = tuple(sampled)
        self.seconds[plan.step] = seconds = sum(self.layer_seconds(layer, plan.chunks) for layer in layers)
        self.now += seconds
        for sequence in self.scheduler.finish_step(StepResult(tuple(sampled), StepCost(seconds))):
            self.token_times[sequence].append(self.now)

    def run_until(self, done, micro_batches=1):
        for _ in range(100_000):
            self.start(micro_batches)
            if done():
                return
            self.grant()
            self.finish()
        pytest.fail("the scheduler does not get there")

    def drain(self, micro_batches=1):
        self.run_until(lambda: not self.steps and not self.orders, micro_batches)

    def measure(self):
        """Lets the scheduler see what a full chunk takes."""
        self.scheduler.add(Request((0,) * self.max_tokens, 1))
        self.drain()
        self.plans.clear()

    def _follow_residual(self, plan, layers):
        """A run of layers must go on with the first of the rows, and from the layer, where the latest one stopped."""
        if layers != LAYERS:
            rows = [(chunk.pages[0], *row) for chunk in plan.chunks for row in enumerate(chunk.tokens, chunk.start)]
            if layers.start:
                assert (self._kept[0][: len(rows)], self._kept[1]) == (rows, layers.start)
            self._kept = rows, layers.stop
