"""Shares time between prompts and the streams that are decoding meanwhile.

Reading the experts makes a step with a prompt's chunk slow whatever the chunk's size, so a chunk that would stall
the streams for too long is cut by layers instead. After each run of layers, the streams decode for as long as it took.
"""

import math
from collections import deque
from collections.abc import Collection, Sequence

from ktray.messages.step import Chunk, StepPlan
from ktray.scheduler.layer_times import LayerTimes

_HEADROOM = 0.9  # layers differ a little, and a step's time leaves out its way to the stages
_WORTHWHILE = 0.75  # of a layer's time, which half of the tokens may take


class Pacer:
    def __init__(self, layers: int, host_expert_layers: Sequence[int], max_stall: float) -> None:
        self.layers = range(layers)
        self._times = LayerTimes(host_expert_layers)
        self._limit = _HEADROOM * max_stall
        # The quicker of two counts, since on a later stage the step before a run competes with it for the shards.
        self._decode_seconds: deque[float] = deque(maxlen=2)
        self._run_step = -1
        self._run_seconds = 0.0  # of the latest run: estimated, and then measured
        self._repaid = 0.0  # to the streams since then

    @property
    def owes_streams(self) -> bool:
        return self._repaid < self._run_seconds

    def whole_seconds(self, chunks: Collection[Chunk]) -> float:
        return self._times.at_most(chunks, self.layers)

    def allows(self, stall: float) -> bool:
        return stall <= self._limit

    def should_halve(self, chunks: Collection[Chunk], half: Collection[Chunk], quarter: Collection[Chunk]) -> bool:
        """If even one layer is known to take too long, unless fewer tokens are known to take nearly as long.

        A guess would not do: where reading the experts takes the time, it would slow the prompt for nothing.
        """
        seconds = self._times.slowest_layer_at_least(chunks)
        if self.allows(seconds):
            return False
        promising = self._times.slowest_layer_at_least(half) < _WORTHWHILE * seconds
        return promising or self.allows(self._times.slowest_layer_at_most(quarter))

    def start_run(self, step: int, chunks: Collection[Chunk], first_layer: int) -> range:
        """The layers that `step` may take these chunks through while streams wait."""
        layers = self._times.longest_run(chunks, self.layers[first_layer:], self._limit)
        estimate = self._times.at_most(chunks, layers)
        self._run_step, self._run_seconds, self._repaid = step, estimate, 0.0
        return layers

    def start_decode(self, share: float) -> None:
        """`share` is the part of the streams that the step has, since micro-batches run side by side."""
        self._repaid += share * min(self._decode_seconds, default=math.inf)

    def forgive(self) -> None:
        """For when no stream is left to be owed anything."""
        self._run_step, self._run_seconds = -1, 0.0

    def observe(self, plan: StepPlan, seconds: float, has_prompt: bool) -> None:
        if has_prompt:
            self._times.observe(plan.chunks, plan.layers or self.layers, seconds)
        else:
            self._decode_seconds.append(seconds)
        if plan.step == self._run_step:
            self._run_seconds = seconds
