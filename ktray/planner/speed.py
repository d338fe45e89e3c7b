"""Estimates the speed of decoding one sequence at a short context, which is bound by reading weights."""

from dataclasses import dataclass

from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Hardware
from ktray.planner.memory import measure_plan
from ktray.planner.plan import DeploymentPlan

# Bytes per second, where the hardware's description has no figure.
_NODE, _GPU, _DISK, _NETWORK = 90e9, 900e9, 2e9, 1.25e9
_THREAD = 11e9  # the most that one expert thread gets through
_GPU_EFFICIENCY = 0.6
# Seconds, for a layer's launches and exchange, and for a step's way through one stage.
_GPU_LAYER, _CPU_LAYER, _STAGE = 50e-6, 20e-6, 0.3e-3
# Seconds for an actor call and its answer, without the network, and for the network's round trip if it has no figure.
_ACTOR_CALL, _ROUND_TRIP = 2.5e-3, 0.1e-3
_CALLS_PER_REMOTE_LAYER = 1  # the shards of a host are called at the same time
_CALLS_PER_CROSSING = 2  # of a step from one host's stage to another's, or of its token back to the first


@dataclass(frozen=True)
class Speed:
    """Seconds for a token."""

    experts: float
    stages: float
    other: float
    remote_stages: float
    remote_shards: float
    host_bandwidth: float  # that the estimate rests on; of the slowest host that reads weights

    @property
    def tokens_per_second(self) -> float:
        return 1 / (self.experts + self.stages + self.other + self.remote_stages + self.remote_shards)


def estimate_speed(plan: DeploymentPlan, cluster: Cluster) -> Speed:
    routing, sizes = plan.model.routing, plan.sizes
    chosen = routing.top_k / max(routing.experts, 1)
    bandwidths = [_bandwidth(plan, index, host) for index, host in enumerate(cluster.named(plan.hosts))]
    cached = [stage.cached_experts * plan.slot_bytes(index) for index, stage in enumerate(plan.stages)]

    experts = 0.0
    for host, budget in enumerate(measure_plan(plan, *cluster).hosts):
        held = sum(sizes.experts[layer] for layer in plan.layers_on(host))
        # As if routing were uniform; real routing hits more often.
        held -= sum(size for size, stage in zip(cached, plan.stages, strict=True) if stage.expert_host == host)
        missed = max(0, held - budget.left) if plan.settings.experts_from_disk else 0
        experts += chosen * (held / bandwidths[host] + missed / _DISK)
    stages = 0.0
    for stage, in_cache in zip(plan.stages, cached, strict=True):
        layers = stage.layers
        read = sum(sizes.layers[layers.start : layers.stop]) + sizes.head * (stage is plan.stages[-1])
        read += int(chosen * (in_cache + sum(sizes.experts[i] for i in plan.gpu_expert_layers if i in layers)))
        if stage.gpu:
            stages += read / ((stage.gpu.bandwidth or _GPU) * _GPU_EFFICIENCY) + len(layers) * _GPU_LAYER
        else:
            stages += read / bandwidths[stage.host] + len(layers) * _CPU_LAYER
    readers = {shard.host for shard in plan.shards} | {stage.host for stage in plan.stages if not stage.gpu}
    return Speed(
        experts=experts,
        stages=stages,
        other=len(plan.stages) * _STAGE,
        remote_stages=remote_stage_seconds(plan, cluster),
        remote_shards=remote_shard_seconds(plan, cluster),
        host_bandwidth=min(bandwidths[host] for host in readers or {0}),
    )


def remote_stage_seconds(plan: DeploymentPlan, cluster: Cluster) -> float:
    """What a token loses because the stages are on several hosts."""
    hosts, seconds = cluster.named(plan.hosts), 0.0
    for sender, receiver in zip(plan.stages, (*plan.stages[1:], plan.stages[0]), strict=True):
        if sender.host != receiver.host:
            size = 4 if sender is plan.stages[-1] else 4 * plan.model.hidden
            seconds += _between(hosts[sender.host], hosts[receiver.host], _CALLS_PER_CROSSING, size)
    return seconds


def remote_shard_seconds(plan: DeploymentPlan, cluster: Cluster) -> float:
    """What a token loses because experts are on other hosts than their stages."""
    hosts, seconds = cluster.named(plan.hosts), 0.0
    each = 8 * (plan.model.hidden + plan.model.routing.top_k)  # activations both ways, and the routing
    for index, stage in enumerate(plan.stages):
        if stage.host != stage.expert_host:
            size = each * len(plan.shards_of(index))
            layer = _between(hosts[stage.host], hosts[stage.expert_host], _CALLS_PER_REMOTE_LAYER, size)
            seconds += len(plan.host_layers_of(index)) * layer
    return seconds


def _between(one: Hardware, other: Hardware, calls: int, size: int) -> float:
    networks = one.network, other.network
    round_trip = max(_ROUND_TRIP if network.round_trip is None else network.round_trip for network in networks)
    return calls * (_ACTOR_CALL + round_trip) + size / min(network.bandwidth or _NETWORK for network in networks)


def _bandwidth(plan: DeploymentPlan, index: int, host: Hardware) -> float:
    pools = [shard.cpus for shard in plan.shards if shard.host == index]
    pools = pools or [stage.cpus for stage in plan.stages if stage.host == index][:1]
    homes = [host.node_of(cpus[0]) if cpus else 0 for cpus in pools]
    # Shards have equal slices, so the slowest sets the pace.
    return len(pools) * min(
        min(max(len(cpus), 1) * _THREAD, (host.node_bandwidth or _NODE) / homes.count(home))
        for cpus, home in zip(pools, homes, strict=True)
    )
