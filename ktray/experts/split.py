"""Divides a layer's experts between the shards and a GPU that streams them, so that both finish together.

An upload takes the same time however many tokens chose the expert, so the shards get those with the fewest.
Imports no torch.
"""

from dataclasses import dataclass

import numpy as np

_CALL_SECONDS = 50e-6  # of calling the shards at all
_SMOOTHING = 0.3
_WORTH_GUESSING = 0.6  # the share of experts in use above which the next layer's are fetched before it has chosen
_GUESSED_SHARE = 0.85  # of as many as this layer streams


@dataclass(frozen=True)
class SplitRates:
    """Seconds for a byte of an expert while both sides work, by the tokens that chose each of the shards' experts."""

    tokens: tuple[int, ...]  # ascending
    shards: tuple[float, ...]
    upload: tuple[float, ...]
    take_turns: bool = False  # both sides need the same cores, so the faster one gets the whole layer


@dataclass(frozen=True)
class Split:
    shards: np.ndarray  # expert numbers
    uploads: np.ndarray  # ascending
    shard_seconds: float  # by the rates alone
    upload_seconds: float  # for one expert
    guesses: int  # how many of the next layer's experts to fetch ahead


class Splitter:
    def __init__(self, rates: SplitRates, bytes_per_token: int) -> None:
        """`bytes_per_token` is what calling the shards sends over the GPU's link."""
        self._rates, self._bytes_per_token = rates, bytes_per_token
        self._slowdowns: dict[int, float] = {}  # of the shards against the rates, for steps of about one size

    def split(
        self, tokens: int, counts: np.ndarray, cached: np.ndarray, fetched: np.ndarray, size: int, backlog: float
    ) -> Split:
        """`counts` has each expert's tokens. The experts `fetched` are on their way, for `backlog` seconds more."""
        rates, wanted = self._rates, (counts > 0) & ~cached
        in_use = int(wanted.sum())
        wanted[fetched] = False
        order = by_demand(counts, np.flatnonzero(wanted))[::-1]
        demand = counts[order]
        each = size * np.interp(demand, rates.tokens, rates.shards) * np.maximum(1, demand / rates.tokens[-1])
        upload = size * float(np.interp(counts.sum() / np.count_nonzero(counts), rates.tokens, rates.upload))

        # By how many experts the shards take.
        computing = np.concatenate([[0], np.cumsum(each)])
        call = np.sign(computing) * (_CALL_SECONDS + tokens * self._bytes_per_token * upload / size)
        shards = computing * self._slowdowns.get(tokens.bit_length(), 1)
        link = backlog + upload * np.arange(len(order), -1, -1)
        seconds = np.maximum(shards, link) + call
        if rates.take_turns:
            seconds[1:-1] = np.inf
        taken = int(np.argmin(seconds))

        # Too few guesses are made up for once the layer has chosen, but too many leave the shards idle.
        guesses = (in_use - taken) * (_GUESSED_SHARE if taken else 1)
        guesses *= in_use >= _WORTH_GUESSING * int((~cached).sum()) and not (taken and rates.take_turns)
        return Split(order[:taken], np.sort(order[taken:]), float(computing[taken]), upload, round(guesses))

    def observe(self, tokens: int, split: Split, shard_seconds: float) -> None:
        """Takes the time that the shards really needed. Given no work, they are soon trusted with some again."""
        before = self._slowdowns.get(tokens.bit_length(), 1)
        seen = min(shard_seconds / split.shard_seconds, 2 * before) if len(split.shards) else min(1, before)
        self._slowdowns[tokens.bit_length()] = before + _SMOOTHING * (seen - before)


def count_pulls(shares: np.ndarray | float, experts: int) -> np.ndarray:
    """For each number of misses up to `experts`, how many the link takes, given its share of both sides' speed.

    Each expert in turn goes to the side that would finish it first, which comes to this.
    """
    return np.floor(shares * np.arange(1, experts + 2)).astype(np.int16)


def by_demand(demand: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """Most wanted first. Demand counts in powers of four, so that neighbours stay together and share a copy."""
    own = demand[experts] + 1e-6
    return experts[np.argsort(-np.round(np.log2(own / own.mean()) / 2), kind="stable")] if len(experts) else experts
