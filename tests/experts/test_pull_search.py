import itertools

import numpy as np
import pytest

from ktray.experts.pull_search import best_share
from ktray.experts.split import count_pulls


def layer_time(share, misses, cpu, link, memory):
    """For rates in experts a second."""
    pulled = count_pulls(share, misses)[misses]
    return max((misses - pulled) / cpu, pulled / link, misses / memory)


def quickest(misses, *rates):
    return min(layer_time(share, misses, *rates) for share in np.linspace(0, 0.99, 200))


@pytest.mark.parametrize("misses", [8, 57])
@pytest.mark.parametrize("rates", [(45, 40, 70), (120, 48, 200), (20, 48, 100), (5, 48, 100)])
def test_the_share_is_close_to_the_best(misses, rates):
    share = best_share(lambda share: layer_time(share, misses, *rates), finely=misses > 8)
    assert layer_time(share, misses, *rates) <= 1.06 * quickest(misses, *rates)


def test_nothing_is_pulled_if_the_cpu_alone_takes_all_that_memory_gives():
    assert best_share(lambda share: layer_time(share, 8, 50, 25, 51), finely=False) == 0


def test_a_slow_link_is_given_up_quickly():
    spent = []

    def seconds(share):
        spent.append(layer_time(share, 57, 60, 3, 100))
        return spent[-1]

    assert best_share(seconds, finely=True) == 0
    assert sum(spent) < 25 * spent[0]


@pytest.mark.parametrize("begins", range(0, 36, 2))
@pytest.mark.parametrize("lasts", [4, 10, 1000])
def test_a_busy_spell_does_not_hide_the_gain(begins, lasts):
    rates, rng, calls = (45, 40, 70), np.random.default_rng(begins), itertools.count()

    def seconds(share):
        busy = begins <= next(calls) < begins + lasts
        return layer_time(share, 8, *rates) * (1.4 if busy else 1) * rng.uniform(1, 1.15)

    assert layer_time(best_share(seconds, finely=False), 8, *rates) <= 1.2 * quickest(8, *rates)
