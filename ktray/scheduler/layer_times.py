"""How long a prompt's chunk takes in a run of layers, judged from the runs that were measured.

A run with twice the layers, or twice the work in each, takes at most twice as long, and one with less takes no longer.
So every measurement bounds any other run from both sides. That needs no model of the hardware, where a step's time may
grow with its tokens or hardly at all.
"""

import bisect
import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ktray.messages.step import Chunk

_REMEMBERED = 64
_EVEN_CONTEXT = 4096  # attending to this many tokens costs at most about as much as the rest of a token's work
_NOISE = 1.25


@dataclass(frozen=True)
class _Load:
    """What each layer has to do. Where attention is cheap only the tokens count, so both are compared."""

    tokens: int
    work: float  # the tokens, each weighed by its context

    @classmethod
    def of(cls, chunks: Collection[Chunk]) -> "_Load":
        work = sum(chunk.size * (1 + (chunk.start + chunk.end) / 2 / _EVEN_CONTEXT) for chunk in chunks)
        return cls(sum(chunk.size for chunk in chunks), work)

    def times(self, other: "_Load") -> float:
        """The most that this can take, in multiples of the other's time."""
        return max(1.0, self.tokens / other.tokens, self.work / other.work)


@dataclass(frozen=True)
class _Run:
    load: _Load
    layers: int
    slow_layers: int  # of those, with their experts in host memory

    def times(self, other: "_Run") -> float:
        if self.slow_layers and not other.slow_layers:
            return math.inf
        depth = max(self.layers / other.layers, self.slow_layers / max(1, other.slow_layers))
        return depth * self.load.times(other.load)


class LayerTimes:
    def __init__(self, host_expert_layers: Sequence[int]) -> None:
        self._slow = sorted(host_expert_layers)
        self._measured: deque[tuple[_Run, float]] = deque()

    def observe(self, chunks: Collection[Chunk], layers: range, seconds: float) -> None:
        """Earlier measurements go if this one is outside their bounds, as the machine has evidently changed."""
        run = self._run(_Load.of(chunks), layers)
        kept = [
            (other, time)
            for other, time in self._measured
            if other != run and time / other.times(run) / _NOISE < seconds < time * run.times(other)
        ]
        self._measured = deque([*kept, (run, seconds)], _REMEMBERED)

    def at_most(self, chunks: Collection[Chunk], layers: range) -> float:
        """Infinite while nothing like it has been measured."""
        return self._at_most(self._run(_Load.of(chunks), layers))

    def slowest_layer_at_least(self, chunks: Collection[Chunk]) -> float:
        load = _Load.of(chunks)
        return max((seconds / run.layers / run.load.times(load) for run, seconds in self._measured), default=0.0)

    def slowest_layer_at_most(self, chunks: Collection[Chunk]) -> float:
        return self._at_most(_Run(_Load.of(chunks), 1, min(1, len(self._slow))))

    def longest_run(self, chunks: Collection[Chunk], layers: range, seconds: float) -> range:
        """The beginning of `layers` that is sure to fit the time, or else its first layer."""
        load, counts = _Load.of(chunks), range(1, len(layers) + 1)
        fitting = bisect.bisect(counts, seconds, key=lambda count: self._at_most(self._run(load, layers[:count])))
        return layers[: max(1, fitting)]

    def _at_most(self, run: _Run) -> float:
        return min((seconds * run.times(other) for other, seconds in self._measured), default=math.inf)

    def _run(self, load: _Load, layers: range) -> _Run:
        slow = bisect.bisect_left(self._slow, layers.stop) - bisect.bisect_left(self._slow, layers.start)
        return _Run(load, len(layers), slow)
