"""Which experts a GPU's cache should hold: in each layer, those that tokens have chosen most of late.

Replacing an expert costs the host's memory as much as a miss does. So a newcomer must lead by more than chance
would give it, and routing with no pattern replaces almost nothing. Imports no torch.
"""

from typing import NamedTuple

import numpy as np

_MEMORY = 8  # an average expert's latest uses that its rate rests on
_LEAD = 2.5  # in standard deviations
_MOST_WEIGHT = 0.5  # of one step, so that another user's prompt does not erase what streams have shown


class Swaps(NamedTuple):
    """Arrays of one length, the most useful swap first."""

    layers: np.ndarray
    experts: np.ndarray
    slots: np.ndarray


class Demand:
    def __init__(self, layers: int, experts: int, top_k: int) -> None:
        self._top_k = top_k
        mean = top_k / max(experts, 1)
        self.weight = mean / _MEMORY  # of one token
        self.rates = np.full((layers, experts), mean, np.float32)  # how often a token chooses each

    def observe(self, counts: np.ndarray) -> None:
        """A step's tokens for each layer and expert. Layers that it left out have none."""
        tokens = counts.sum(axis=1, keepdims=True, dtype=np.float32) / self._top_k
        weight = np.minimum(_MOST_WEIGHT, 1 - (1 - self.weight) ** tokens)
        self.rates += weight * (counts / np.maximum(tokens, 1) - self.rates)


def choose_swaps(demand: Demand, holders: np.ndarray) -> Swaps:
    """`holders` is [layers, slots]: the expert in each slot."""
    rates = demand.rates.copy()
    held = np.take_along_axis(rates, holders, axis=1)
    np.put_along_axis(rates, holders, -1, axis=1)
    most = min(holders.shape[1], rates.shape[1] - holders.shape[1])
    slots, experts = np.argsort(held)[:, :most], np.argsort(-rates)[:, :most]
    leaving, coming = np.take_along_axis(held, slots, axis=1), np.take_along_axis(rates, experts, axis=1)
    gain, mean = coming - leaving, (coming + leaving) / 2
    layers, ranks = np.nonzero(gain > _LEAD * np.sqrt(demand.weight * np.abs(mean * (1 - mean))))
    order = np.argsort(-gain[layers, ranks])
    layers, ranks = layers[order], ranks[order]
    return Swaps(layers, experts[layers, ranks], slots[layers, ranks])
