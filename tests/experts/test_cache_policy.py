import numpy as np
import pytest

from ktray.experts.cache_policy import Demand, choose_swaps

LAYERS, TOP_K = 4, 8


class Simulation:
    def __init__(self, experts):
        self.demand, self.holders = Demand(LAYERS, experts, TOP_K), np.tile(np.arange(experts // 4), (LAYERS, 1))
        self.rng = np.random.default_rng(0)

    def counts(self, bias, tokens=1):
        ids = (self.rng.gumbel(size=(tokens, *bias.shape)) + bias).argsort()[..., -TOP_K:]
        return (ids[..., None] == np.arange(bias.shape[1])).sum(axis=(0, 2))

    def run(self, bias, steps):
        """Hits and swaps, as shares of the choices."""
        hits = swapped = 0
        for _ in range(steps):
            counts = self.counts(bias)
            hits += np.take_along_axis(counts, self.holders, axis=1).sum()
            self.demand.observe(counts)
            swaps = choose_swaps(self.demand, self.holders)
            self.holders[swaps.layers, swaps.slots] = swaps.experts
            swapped += len(swaps.layers)
            assert all(len(set(row)) == len(row) for row in self.holders.tolist())
        return np.array([hits, swapped]) / (steps * LAYERS * TOP_K)

    def best_hits(self, bias):
        counts = np.sort(self.counts(bias, 1000))
        return counts[:, -self.holders.shape[1] :].sum() / counts.sum()


@pytest.mark.parametrize("experts", [32, 128, 256])
def test_routing_with_no_pattern_replaces_next_to_nothing(experts):
    hits, swaps = Simulation(experts).run(np.zeros((LAYERS, experts)), 800)
    assert hits == pytest.approx(0.25, abs=0.02)
    assert swaps < 0.01


@pytest.mark.parametrize("experts", [32, 256])
def test_the_cache_follows_a_change_of_subject(experts):
    simulation = Simulation(experts)
    for _ in range(2):
        bias = simulation.rng.standard_normal((LAYERS, experts))
        simulation.run(bias, 2 * experts)
        assert simulation.run(bias, 200)[0] > 0.85 * simulation.best_hits(bias)


def test_a_prompt_prepares_the_cache_for_its_answer():
    simulation = Simulation(128)
    bias = simulation.rng.standard_normal((LAYERS, 128))
    simulation.demand.observe(simulation.counts(bias, 500))
    assert simulation.run(bias, 20)[0] > 0.7 * simulation.best_hits(bias)


def test_a_layer_that_a_step_left_out_keeps_its_rates():
    demand = Demand(2, 4, 1)
    demand.observe(np.array([[9, 0, 0, 0], [0, 0, 0, 0]]))
    assert demand.rates[0, 0] > 0.25
    assert (demand.rates[1] == 0.25).all()
