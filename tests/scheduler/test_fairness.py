"""Requests that cannot all have pages at once."""

import itertools

import pytest

from ktray.kvcache.tiers import TierPlan
from ktray.messages.generation import Request
from tests.scheduler.machine import MAX_STALL, NO_TIERS, TURN, Machine, expected_tokens
from tests.scheduler.test_reuse import text

RAM = TierPlan(256, True, False, 16)
DISK = TierPlan(32, False, True, 16)
WHOLE_POOL = [Request(text(1000), 24), Request(text(8), 1016)]


def slow_machine(tiers, **options):
    """A step takes a tenth of a second, and a whole pool many turns."""
    machine = Machine(pages=64, max_tokens=8, tiers=tiers, **options)
    machine.layer_seconds = lambda layer, chunks: 0.005
    return machine


@pytest.mark.parametrize("request_", WHOLE_POOL)
@pytest.mark.parametrize("tiers", [NO_TIERS, RAM, DISK])
def test_a_request_for_the_whole_pool_finishes_among_endless_short_ones(tiers, request_):
    machine, seeds = slow_machine(tiers), itertools.count(1)

    def keep_busy():
        while len(machine.roster.running) + len(machine.roster.waiting) < 6:
            machine.add(Request(text(40, next(seeds)), 10))

    keep_busy()
    long = machine.add(request_)
    machine.run_until(lambda: keep_busy() or long.finish_reason)
    assert long.tokens == expected_tokens(request_)


@pytest.mark.parametrize("request_", WHOLE_POOL)
@pytest.mark.parametrize("max_sequences", [1, 4])
def test_a_short_request_waits_for_a_turn_and_not_for_the_long_one(request_, max_sequences):
    machine = slow_machine(RAM, max_sequences=max_sequences)
    long = machine.add(request_)
    machine.run_until(lambda: len(long.pages) > 50 and machine.computed[long] > 0)
    short, arrived = machine.add(Request(text(200, 1), 3)), machine.now
    machine.drain()
    # Alone it takes 2.8 s, which is two turns. Before each it waits for one of the other's, and for two queued steps.
    assert machine.token_times[short][-1] - arrived < 2.8 + 2 * (TURN + 0.2)
    assert machine.token_times[short][-1] < machine.token_times[long][-1]
    assert (long.tokens, short.tokens) == (expected_tokens(request_), expected_tokens(short.request))


def test_a_short_request_passes_a_long_one_that_waits_for_pages():
    machine = slow_machine(RAM)
    machine.add(Request(text(300, 1), 100))
    long, short = machine.add(WHOLE_POOL[0]), machine.add(Request(text(20, 2), 3))
    machine.drain()
    assert machine.token_times[short][-1] < TURN < machine.token_times[long][0]


@pytest.mark.parametrize(("tiers", "kind"), [(RAM, "load"), (DISK, "read")])
def test_a_preempted_request_resumes_from_a_lower_tier(tiers, kind):
    machine = slow_machine(tiers)
    older, younger = (machine.add(Request(text(400, seed), 600)) for seed in range(2))
    machine.drain()
    assert [older.tokens, younger.tokens] == [expected_tokens(each.request) for each in (older, younger)]
    assert machine.roster.preemptions > 0
    assert machine.storage.done[kind] > 25
    assert machine.computed[younger] < 1000 + 16 * machine.roster.preemptions
    assert younger.cached_tokens == 0  # it computed them itself


def test_a_request_that_made_way_in_a_full_batch_gets_its_turns_too():
    machine = slow_machine(RAM, max_sequences=1)
    older = machine.add(Request(text(600), 400))
    machine.run_until(lambda: len(older.tokens) > 610)
    machine.add(Request(text(10, 1), 480))
    machine.drain()
    assert TURN < max(b - a for a, b in itertools.pairwise(machine.token_times[older])) < 2 * TURN


def test_stuck_writes_do_not_end_the_turns():
    machine = slow_machine(TierPlan(8, False, True, 4), max_sequences=1)
    machine.stuck = {"write"}
    machine.answer(Request(text(200, 5), 1))
    long = machine.add(Request(text(600), 200))
    machine.run_until(lambda: len(long.tokens) > 610)
    short, arrived = machine.add(Request(text(10, 1), 3)), machine.now
    machine.run_until(lambda: short.finish_reason)
    assert machine.token_times[short][0] - arrived < TURN


def test_a_stream_that_began_while_older_requests_guides_were_opened_is_not_paused_for_them():
    machine = slow_machine(RAM, max_sequences=2)
    choices = [machine.add(Request(text(4, seed), 40)) for seed in range(6)]
    for choice in choices:
        choice.is_ready = False
    stream = machine.add(Request(text(4, 9), 100))
    machine.run_until(lambda: machine.token_times[stream])
    for choice in choices:
        choice.is_ready = True
    machine.drain()
    assert all(choice.finish_reason for choice in choices)
    assert max(b - a for a, b in itertools.pairwise(machine.token_times[stream])) <= MAX_STALL
