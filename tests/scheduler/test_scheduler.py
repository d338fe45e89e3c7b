import random
from collections import deque

import pytest

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.kvcache.pool import PagePool
from ktray.messages.generation import Request
from ktray.messages.step import TokenSource
from ktray.scheduler.scheduler import Scheduler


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

    def __init__(self, pages, max_tokens=32, max_sequences=4, depth=2):
        self.scheduler, self.pool = Scheduler(pages, max_tokens, max_sequences), PagePool(pages)
        self.max_tokens, self.max_sequences, self.depth = max_tokens, max_sequences, depth
        self.steps, self.orders, self.slots, self.sampled, self.plans = deque(), deque(), {}, {}, []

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
        for chunk in plan.chunks:
            assert len(chunk.pages) == pages_for(chunk.end)
            source = chunk.tokens
            tokens = [self.sampled[source.step][source.row]] if isinstance(source, TokenSource) else source
            slots = [(chunk.pages[i // PAGE_SIZE], i % PAGE_SIZE) for i in range(chunk.end)]
            self.slots.update(zip(slots[chunk.start :], tokens, strict=True))
            if chunk.sampling:
                sampled.append(next_token(self.slots[slot] for slot in slots))
        self.sampled[plan.step] = tuple(sampled)
        self.scheduler.finish_step(tuple(sampled))

    def drain(self, micro_batches=1):
        for _ in range(100_000):
            self.start(micro_batches)
            if not self.steps and not self.orders:
                return
            self.grant()
            self.finish()
        pytest.fail("the scheduler does not come to rest")


@pytest.mark.parametrize("seed", range(150))
def test_any_interleaving_finishes_every_request_rightly_and_frees_every_page(seed):
    rng = random.Random(seed)
    pages = rng.choice([1, 2, 5, 12])
    machine = Machine(pages, rng.choice([1, 7, 16, 64]), rng.choice([1, 2, 3, 8]), rng.choice([2, 3, 4]))
    sequences, cancelled = [], set()

    def add():
        length = rng.randrange(1, pages * PAGE_SIZE) // rng.choice([1, 8]) or 1
        prompt = tuple(rng.randrange(50) for _ in range(length))
        stops = frozenset(rng.sample(range(50), rng.choice([0, 2])))
        room = pages * PAGE_SIZE - length
        sequences.append(
            machine.scheduler.add(Request(prompt, rng.choice([room, rng.randint(1, room)]), stop_tokens=stops))
        )

    def cancel():
        sequence = rng.choice(sequences)
        cancelled.add(sequence)
        machine.scheduler.remove(sequence)

    add()
    actions = [add, cancel, lambda: machine.start(rng.choice([1, 2])), machine.grant, machine.finish]
    for action in rng.choices(actions, [3, 1, 40, 25, 30], k=1000):
        action()
    machine.drain()

    for sequence in sequences:
        expected = expected_tokens(sequence.request)
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in cancelled else expected)
    assert machine.scheduler.free_pages == pages
    assert not machine.scheduler.running
    assert not machine.scheduler.waiting


def test_decoding_goes_on_between_the_chunks_of_a_long_prompt():
    machine = Machine(pages=64, max_tokens=16)
    machine.scheduler.add(Request((1, 2), 30))
    machine.scheduler.add(Request((3,) * 100, 1))
    machine.drain()
    assert [[chunk.size for chunk in plan.chunks] for plan in machine.plans[:3]] == [
        [2, 14],
        [1, 15],
        [1, 15],
    ]


def test_the_next_step_is_queued_before_the_token_is_known():
    machine = Machine(pages=4)
    machine.scheduler.add(Request((1, 2), 30))
    machine.start()
    machine.grant()
    machine.start()
    assert [plan.chunks[0].tokens for plan in machine.steps] == [(1, 2), TokenSource(0, 0)]


def test_no_step_waits_for_a_slow_manager():
    machine = Machine(pages=64)
    sequence = machine.scheduler.add(Request((1,), 200))
    machine.start()
    for step in range(199):
        if step % 5 == 0:
            machine.grant()
        machine.start()
        assert len(machine.steps) == 2
        machine.finish()
    assert len(sequence.tokens) == 200


def test_pages_are_not_reserved_for_max_tokens():
    machine = Machine(pages=8)
    for _ in range(4):
        machine.scheduler.add(Request((1,), 127))
    machine.start()
    machine.grant()
    assert len(machine.scheduler.running) == 4


def test_micro_batches_take_turns():
    machine = Machine(pages=16, depth=3)
    for token in range(4):
        machine.scheduler.add(Request((token,), 6))
    machine.drain(micro_batches=2)
    first, second, third = ({chunk.pages[0] for chunk in plan.chunks} for plan in machine.plans[:3])
    assert len(first) == len(second) == 2
    assert first.isdisjoint(second)
    assert third == first
