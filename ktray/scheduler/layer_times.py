"""How long a prompt's chunk takes in a run of layers, judged from the runs that were measured.

A run with twice the layers, or twice the work in each, takes at most twice as long, and one with less takes no longer.
So every measurement gives an upper bound for any other run, and the least of them is the estimate. It needs no model
of the hardware, where a step's time may grow with its tokens or hardly at all.
"""

import bisect
import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ktray.messages.step import Chunk

_REMEMBERED = 32
_EVEN_CONTEXT = 4096  # attending to this many tokens costs at most about as much as the rest of a token's work


@dataclass(frozen=True)
class _Size:
    layers: int
    slow_layers: int  # of those, with their experts in host memory
    work: float  # in each

    def times(self, other: "_Size") -> float:
        """The most that this can take, in multiples of the other's time."""
        if self.slow_layers and not other.slow_layers:
            return math.inf
        depth = max(self.layers / other.layers, self.slow_layers / max(1, other.slow_layers))
        return depth * max(1.0, self.work / other.work)


class LayerTimes:
    def __init__(self, host_expert_layers: Sequence[int]) -> None:
        self._slow = sorted(host_expert_layers)
        self._measured: deque[tuple[_Size, float]] = deque(maxlen=_REMEMBERED)

    def observe(self, chunks: Iterable[Chunk], layers: range, seconds: float) -> None:
        """Earlier measurements go if they promised less, as the machine has evidently changed."""
        size = self._size(_work(chunks), layers)
        kept = [(other, time) for other, time in self._measured if other != size and time * size.times(other) > seconds]
        self._measured = deque([*kept, (size, seconds)], _REMEMBERED)

    def seconds(self, chunks: Iterable[Chunk], layers: range) -> float:
        """Infinite while nothing like it has been measured."""
        return self._bound(self._size(_work(chunks), layers))

    def longest_run(self, chunks: Iterable[Chunk], layers: range, seconds: float) -> range:
        """The beginning of `layers` that fits the time, or else its first layer."""
        work, counts = _work(chunks), range(1, len(layers) + 1)
        fitting = bisect.bisect(counts, seconds, key=lambda count: self._bound(self._size(work, layers[:count])))
        return layers[: max(1, fitting)]

    def _bound(self, size: _Size) -> float:
        return min((seconds * size.times(other) for other, seconds in self._measured), default=math.inf)

    def _size(self, work: float, layers: range) -> _Size:
        slow = bisect.bisect_left(self._slow, layers.stop) - bisect.bisect_left(self._slow, layers.start)
        return _Size(len(layers), slow, work)


def _work(chunks: Iterable[Chunk]) -> float:
    return sum(chunk.size * (1 + (chunk.start + chunk.end) / 2 / _EVEN_CONTEXT) for chunk in chunks)
