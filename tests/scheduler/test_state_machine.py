"""Admitting, sharing, preempting, cancelling, evicting, restoring and crashing, in any order."""

import random
from collections import Counter

import pytest

from ktray.attention.spec import PAGE_SIZE
from ktray.kvcache.tiers import TierPlan
from ktray.messages.generation import Request
from tests.scheduler.machine import Machine, expected_tokens


def random_machine(rng, pages):
    slots, has_disk = rng.choice([0, 1, 3, 40]), rng.random() < 0.6
    tiers = TierPlan(slots or 2 * has_disk, bool(slots), has_disk, rng.choice([1, 2, 8]))
    machine = Machine(pages, rng.choice([1, 7, 16, 64]), rng.choice([1, 2, 3, 8]), rng.choice([2, 3, 4]), tiers=tiers)
    slowest, power = rng.choice([0.001, 0.05, 1]), rng.randrange(2)
    machine.layer_seconds = lambda layer, chunks: rng.uniform(0.5, 1) * slowest * chunks[0].size ** power
    machine.audits = True
    return machine


def random_request(rng, pages, earlier):
    """Most begin as an earlier one did, or go on from its answer."""
    length = rng.randrange(1, pages * PAGE_SIZE) // rng.choice([1, 1, 8]) or 1
    start = rng.choice(earlier).tokens if earlier and rng.random() < 0.8 else []
    start = start[: rng.choice([length, rng.randint(0, length)])]
    prompt = (*start, *rng.choices(range(50), k=length - len(start)))
    room = pages * PAGE_SIZE - length
    stops = frozenset(rng.sample(range(50), rng.choice([0, 2])))
    salt = rng.choice(["", "", "", "other"])
    max_tokens, scores = rng.choice([1, room, rng.randint(1, room)]), rng.choice([None, None, None, 0])
    return Request(prompt, max_tokens, stop_tokens=stops, cache_salt=salt, prompt_logprobs=scores)


def play(seed):
    """Returns what happened how often."""
    rng = random.Random(seed)
    pages = rng.choice([1, 2, 5, 12, 24])
    machine, sequences, cancelled = random_machine(rng, pages), [], set()
    storage = machine.storage

    def add():
        if len(machine.roster.waiting) < 4:
            sequences.append(machine.add(random_request(rng, pages, sequences)))

    def cancel():
        cancelled.add(sequence := rng.choice(sequences[-6:]))
        machine.roster.remove(sequence)

    def damage_disk():
        for key in rng.sample([*storage.disk], min(2, len(storage.disk))):
            if rng.random() < 0.5:
                storage.unreadable.add(key)
            else:
                del storage.disk[key]

    def crash():
        crashes.update(preempted=machine.roster.preemptions, crashed=1)
        machine.crash(loses_kv=rng.random() < 0.3, loses_manager=rng.random() < 0.5)

    add()
    crashes = Counter()
    weights = {add: 3, cancel: 1, damage_disk: 0.5, machine.fill: 10, machine.grant: 20, machine.finish: 30}
    weights |= {
        crash: rng.choice([0, 0.3]),
        lambda: machine.start(rng.choice([1, 2])): 40,
        lambda: machine.copy(rng.randrange(9)): rng.choice([2, 20]),
    }
    for action in rng.choices([*weights], [*weights.values()], k=1500):
        action()
    machine.drain()

    for sequence in sequences:
        expected = expected_tokens(sequence.request)
        assert sequence.tokens == (expected[: len(sequence.tokens)] if sequence in cancelled else expected)
        assert sequence.cached_tokens < len(sequence.request.prompt)
        if sequence.finish_reason:
            assert sequence.cached_tokens + machine.computed[sequence] >= len(expected) - 1
            is_scored = sequence.request.prompt_logprobs is not None
            assert machine.scored[sequence] == [*enumerate(sequence.request.prompt)][1:] * is_scored
    assert machine.roster.free_pages == pages
    assert not machine.roster.cache.copying
    assert [*machine.roster.running, *machine.roster.waiting, *machine.manager._owners] == []
    cached = sum(sequence.cached_tokens for sequence in sequences)
    counts = Counter(preempted=machine.roster.preemptions, cancelled=len(cancelled), cached=cached)
    return storage.done + crashes + counts


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(1, 40))])
def test_no_page_is_leaked_freed_twice_or_misattributed_and_every_request_finishes(first):
    events = Counter()
    for seed in range(50 * first, 50 * first + 50):
        print("seed", seed)
        events += play(seed)
    assert {"preempted", "cancelled", "cached", "crashed", "save", "load", "write", "find", "read"} == events.keys()
