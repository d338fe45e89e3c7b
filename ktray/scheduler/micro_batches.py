"""Whether to split a decode batch, so that one stage's GPU works while another stage waits for experts.

Splitting has a price: an expert that tokens of both parts choose is read twice.
"""

from ktray.messages.step import StepCost
from ktray.ops.routing import Routing

_SMOOTHING = 0.1
_WORTHWHILE = 0.95


class MicroBatchAdvisor:
    def __init__(self, routing: Routing, moe_layers: int, gpus: int) -> None:
        self._routing, self._moe_layers, self._gpus = routing, moe_layers, gpus
        self._gpu_seconds = 0.0  # for a step, over all stages; it hardly depends on the batch
        self._read_seconds = 0.0  # the shards' time for each expert that is used, whoever serves it

    def observe(self, cost: StepCost) -> None:
        """Takes the cost of a decode step."""
        self._gpu_seconds += _SMOOTHING * (cost.seconds - cost.expert_seconds - self._gpu_seconds)
        used = cost.experts_read + cost.experts_uploaded + cost.experts_cached
        self._read_seconds += _SMOOTHING * (cost.expert_seconds / max(1, used) - self._read_seconds)

    def parts(self, sequences: int) -> int:
        if not self._moe_layers:  # with no expert to read twice, splitting costs nothing
            return max(1, min(sequences, self._gpus))
        best = 1
        for parts in range(2, min(sequences, self._gpus) + 1):
            if self._round_seconds(sequences, parts) < _WORTHWHILE * self._round_seconds(sequences, best):
                best = parts
        return best

    def _round_seconds(self, sequences: int, parts: int) -> float:
        """To give each sequence a token: one part's way through the pipeline, or the shards' work on all."""
        reading = self._routing.distinct_experts(sequences / parts) * self._moe_layers * self._read_seconds
        return max(self._gpu_seconds + reading, parts * reading)
