"""What a step reads and computes under a plan. With a machine's measured rates, that limits its speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ktray.attention.spec import GqaSpec
from ktray.models.spec import ModelSpec

if TYPE_CHECKING:
    from ktray.planner.plan import DeploymentPlan


@dataclass(frozen=True)
class Work:
    """Summed over all stages. A multiplication and an addition count as two operations."""

    gpus: int  # 0 if the stages are on the CPU
    chunk_size: int
    layer_bytes: int  # without routed experts
    layer_operations: int  # for each token
    attention_operations: int  # for each pair of a token and one that it attends to
    head_bytes: int
    head_operations: int  # for each token that is sampled
    expert_operations: int  # for one token in one expert
    host_layers: int  # whose routed experts are in host memory
    host_expert_bytes: float  # of one expert, on average over those layers
    cached_experts: float  # that a GPU has room for, likewise
    gpu_layers: int  # whose routed experts are on a GPU
    gpu_expert_bytes: float

    @classmethod
    def of(cls, plan: "DeploymentPlan") -> "Work":
        spec, sizes, on_host = plan.model, plan.sizes, plan.host_expert_layers

        def expert_bytes(layers: Sequence[int]) -> float:
            return _mean([sizes.experts[layer] / spec.routing.experts for layer in layers])

        return cls(
            gpus=plan.distinct_gpus,
            chunk_size=plan.max_tokens,
            layer_bytes=sum(sizes.layers),
            layer_operations=2 * sizes.layer_weights,
            attention_operations=spec.layers * _pair_operations(spec),
            head_bytes=sizes.head,
            head_operations=2 * spec.vocab_size * spec.hidden,
            expert_operations=2 * 3 * spec.hidden * spec.expert_width,
            host_layers=len(on_host),
            host_expert_bytes=expert_bytes(on_host),
            cached_experts=_mean([stage.cached_experts for stage in plan.stages for i in stage.layers if i in on_host]),
            gpu_layers=len(plan.gpu_expert_layers),
            gpu_expert_bytes=expert_bytes(plan.gpu_expert_layers),
        )


def _pair_operations(spec: ModelSpec) -> int:
    """A score and a weighted value for each head. Latent attention counts in its cheapest form, the expanded one."""
    attention = spec.attention
    if isinstance(attention, GqaSpec):
        return 2 * attention.heads * 2 * attention.head_dim
    assert spec.latent_heads
    return 2 * attention.heads * (spec.latent_heads.key_dim + attention.rope_dim + spec.latent_heads.value_dim)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / max(len(values), 1)
