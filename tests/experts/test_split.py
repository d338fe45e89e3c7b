import itertools
from dataclasses import replace

import numpy as np
import pytest

from ktray.experts.split import SplitRates, Splitter, count_pulls

SIZE, NONE = 3 << 20, np.empty(0, int)
# The shards are bound by memory up to 8 tokens, and then by arithmetic.
RATES = SplitRates((1, 8, 64), (1 / 60e9, 1 / 60e9, 8 / 60e9), (1 / 45e9,) * 3)


def split(counts, splitter=None, cached=(), fetched=NONE, backlog=0.0):
    counts = np.array(counts)
    splitter = splitter or Splitter(RATES, 0)
    return splitter.split(128, counts, np.isin(np.arange(len(counts)), cached), np.array(fetched), SIZE, backlog)


def seconds(counts, shards):
    computing = sum(SIZE / 60e9 * max(1, counts[expert] / 8) for expert in shards) + 50e-6 * bool(len(shards))
    return max(computing, SIZE / 45e9 * (np.count_nonzero(counts) - len(shards)) + 50e-6 * bool(len(shards)))


@pytest.mark.parametrize("seed", range(5))
def test_no_other_division_is_much_quicker(seed):
    counts = np.random.default_rng(seed).geometric(0.05, 12)
    every = (subset for size in range(13) for subset in itertools.combinations(range(12), size))
    assert seconds(counts, split(counts).shards) <= 1.1 * min(seconds(counts, subset) for subset in every)


def test_sides_that_share_their_cores_take_whole_layers():
    splitter = Splitter(replace(RATES, take_turns=True), 0)
    few, many = split([4] * 12, splitter), split([1, 2, *[60] * 10], splitter)
    assert (len(few.shards), len(few.uploads), few.guesses) == (12, 0, 0)
    assert (len(many.shards), len(many.uploads), many.guesses) == (0, 12, 12)


def test_each_chosen_expert_is_served_once():
    result = split([3, 0, 9, 1, 200, 7, 0, 30, 2, 5], cached=[2, 6], fetched=[1, 7])
    assert sorted([*result.shards, *result.uploads]) == [0, 3, 4, 5, 8, 9]
    assert 3 in result.shards
    assert 4 in result.uploads


def test_the_link_gets_more_as_tokens_grow_and_stays_in_runs():
    rng = np.random.default_rng(0)
    few, many = (split(rng.poisson(mean, 128) + 1).uploads for mean in (4, 256))
    assert 45 < len(few) < 65
    assert len(many) > 120
    assert np.count_nonzero(np.diff(split(rng.poisson(64, 128)).uploads) > 1) < 5


def test_a_busy_link_leaves_more_to_the_shards():
    counts = [4] * 128
    idle, busy = (split(counts, fetched=range(60), backlog=backlog) for backlog in (0, 0.01))
    assert len(idle.shards) < len(busy.shards) == 68


def test_experts_are_fetched_ahead_only_when_most_are_in_use():
    crowded = split([4] * 128)
    assert 0 < crowded.guesses < len(crowded.uploads)
    assert split([1] * 40 + [0] * 88).guesses == 0


def test_shards_that_prove_slower_than_measured_get_less():
    splitter, counts = Splitter(RATES, 0), [4] * 128
    first = split(counts, splitter)
    for _ in range(20):
        latest = split(counts, splitter)
        splitter.observe(128, latest, 3 * latest.shard_seconds)
    assert (len(first.shards), len(latest.shards)) == (73, 39)  # 128 * 60 / (60 + 45), and 128 * 20 / (20 + 45)


def test_shards_get_work_again_after_a_busy_spell():
    splitter, counts, taken = Splitter(RATES, 0), [1] * 8 + [0] * 120, []
    for delay in [0.01] * 30 + [0] * 20:
        latest = split(counts, splitter)
        splitter.observe(128, latest, latest.shard_seconds + delay)
        taken.append(len(latest.shards))
    assert min(taken) == 0
    assert taken[-1] >= taken[0] - 1 > 0


@pytest.mark.parametrize("share", [0.07, 0.39, 0.61, 0.97])
def test_a_decode_step_pulls_the_number_that_finishes_soonest(share):
    for misses, pulls in enumerate(count_pulls(share, 60)):
        times = [max(count / share, (misses - count) / (1 - share)) for count in range(misses + 1)]
        assert times[pulls] == pytest.approx(min(times))
