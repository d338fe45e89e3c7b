import random

import pytest

from ktray.attention.spec import PAGE_SIZE
from ktray.messages.generation import Request
from ktray.messages.step import TokenSource
from tests.scheduler.machine import Machine, expected_tokens


@pytest.mark.parametrize("seed", range(150))
def test_any_interleaving_finishes_every_request_rightly_and_frees_every_page(seed):
    rng = random.Random(seed)
    pages = rng.choice([1, 2, 5, 12])
    machine = Machine(pages, rng.choice([1, 7, 16, 64]), rng.choice([1, 2, 3, 8]), rng.choice([2, 3, 4]))
    slowest = rng.choice([0.001, 0.05, 1])
    machine.layer_seconds = lambda layer, chunks: rng.uniform(0.5, 1) * slowest * chunks[0].size ** (seed % 2)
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
    machine.measure()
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
