"""Estimates the speed of decoding one sequence at a short context, which is bound by reading weights."""

from dataclasses import dataclass

from ktray.planner.hardware import Hardware
from ktray.planner.plan import DeploymentPlan
from ktray.planner.weights import WeightSizes

# Bytes per second, where the hardware's description has no figure.
_NODE, _GPU, _DISK = 90e9, 900e9, 2e9
_THREAD = 11e9  # the most that one expert thread gets through
_GPU_EFFICIENCY = 0.6
# Seconds, for a layer's launches and exchange, and for a step's way through one stage.
_GPU_LAYER, _CPU_LAYER, _STAGE = 50e-6, 20e-6, 0.3e-3


@dataclass(frozen=True)
class Speed:
    """Seconds for a token."""

    experts: float
    stages: float
    other: float
    host_bandwidth: float  # that the estimate rests on

    @property
    def tokens_per_second(self) -> float:
        return 1 / (self.experts + self.stages + self.other)


def estimate_speed(plan: DeploymentPlan, sizes: WeightSizes, hardware: Hardware, spare_host_bytes: int) -> Speed:
    routing = plan.model.routing
    chosen = routing.top_k / max(routing.experts, 1)
    pools = [shard.cpus for shard in plan.shards] or [plan.stages[0].cpus]
    homes = [hardware.node_of(cpus[0]) if cpus else 0 for cpus in pools]
    # Shards have equal slices, so the slowest sets the pace.
    bandwidth = len(pools) * min(
        min(max(len(cpus), 1) * _THREAD, (hardware.node_bandwidth or _NODE) / homes.count(home))
        for cpus, home in zip(pools, homes, strict=True)
    )

    held = sum(sizes.experts[layer] for layer in plan.host_expert_layers)
    cached = [stage.cached_experts * plan.slot_bytes(index) for index, stage in enumerate(plan.stages)]
    held -= sum(cached)  # as if routing were uniform; real routing hits more often
    missed = max(0, held - spare_host_bytes) if plan.settings.experts_from_disk else 0
    stages = 0.0
    for stage, in_cache in zip(plan.stages, cached, strict=True):
        layers = stage.layers
        read = sum(sizes.layers[layers.start : layers.stop]) + sizes.head * (stage is plan.stages[-1])
        read += int(chosen * (in_cache + sum(sizes.experts[i] for i in plan.gpu_expert_layers if i in layers)))
        if stage.gpu:
            stages += read / ((stage.gpu.bandwidth or _GPU) * _GPU_EFFICIENCY) + len(layers) * _GPU_LAYER
        else:
            stages += read / bandwidth + len(layers) * _CPU_LAYER
    return Speed(chosen * (held / bandwidth + missed / _DISK), stages, len(plan.stages) * _STAGE, bandwidth)
