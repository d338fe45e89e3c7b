"""Which hosts of a cluster are worth trying together."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ktray.attention.spec import PAGE_SIZE
from ktray.models.spec import ModelSpec
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.plan import counted
from ktray.planner.refusals import LacksHardware
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings, parse_ranges

_TRIES = 8  # of each size, besides the roomiest; a layout takes tens of milliseconds

_Group = tuple[int, ...]  # places in the cluster, in order


@dataclass(frozen=True)
class Team:
    stage_hosts: tuple[Hardware, ...]
    expert_hosts: tuple[Hardware, ...]  # that run no stage

    @property
    def hosts(self) -> tuple[Hardware, ...]:
        return self.stage_hosts + self.expert_hosts


def gpu_expert_layers(settings: Settings, spec: ModelSpec) -> tuple[int, ...]:
    """Dense layers among them are passed over, so that a range may span the whole model."""
    named = parse_ranges(settings.gpu_expert_layers or "", "layer")
    return tuple(layer for layer in spec.moe_layers() if layer in named)


class Teams:
    """Judges by sums of memory alone, for a KV pool of `pages`. If a stage can have a GPU, all stages get one."""

    def __init__(self, settings: Settings, spec: ModelSpec, sizes: WeightSizes, cluster: Cluster, pages: int) -> None:
        self._settings, self._cluster, self._most_stages = settings, cluster, settings.stage_count or spec.layers
        cards = [_stage_gpus(settings, host) for host in cluster]
        self._gpus = [*map(len, cards)]
        self._gpu_bytes = [sum(gpu.free_bytes for gpu in gpus) for gpus in cards]
        self._expert_bytes = [host.memory_bytes * host.holds_experts for host in cluster]
        self._on_gpus = any(self._gpus)
        self._for_stages = [i for i, host in enumerate(cluster) if (cards[i] if self._on_gpus else host.runs_stages)]

        attention = replace(spec.attention, fp8=settings.kv_dtype == "fp8")
        kv = spec.layers * pages * PAGE_SIZE * attention.cache_bytes_per_token
        on_gpu = sum(sizes.experts[layer] for layer in gpu_expert_layers(settings, spec)) * self._on_gpus
        self._stages_need = sizes.for_layers(range(spec.layers)) + kv + on_gpu
        self._experts = sum(sizes.experts) - on_gpu

    def promising(self) -> Iterator[Team]:
        """The smallest first, and among those of one size, those with the most GPUs."""
        for size in self._sizes():
            enough = [groups for groups in self._of_size(size) if min(self._coverage(*groups)) >= 1]
            roomiest = [max(enough, key=lambda groups: self._coverage(*groups))] if enough else []
            yield from itertools.starmap(self._team, dict.fromkeys(enough[:_TRIES] + roomiest))

    def closest(self) -> tuple[Team, bool]:
        """The one that comes nearest to holding the model, and whether it may."""
        for size in reversed(self._sizes()):
            if choices := self._of_size(size):
                best = max(choices, key=lambda groups: self._coverage(*groups))
                return self._team(*best), min(self._coverage(*best)) >= 1
        raise LacksHardware(self._why_none())

    def _sizes(self) -> Sequence[int]:
        return [self._settings.nodes] if self._settings.nodes else range(1, len(self._cluster) + 1)

    def _team(self, stages: _Group, experts: _Group) -> Team:
        return Team(tuple(self._cluster[i] for i in stages), tuple(self._cluster[i] for i in experts))

    def _of_size(self, size: int) -> list[tuple[_Group, _Group]]:
        settings, room = self._settings, self._expert_bytes.__getitem__
        least_gpus = 0 if settings.nodes else min(settings.stage_count or 0, sum(self._gpus))
        ranks = {}
        for count in range(1, min(size, len(self._for_stages), self._most_stages) + 1):
            by_count = _groups(self._for_stages, count, self._gpus.__getitem__, room)
            for stages in by_count | _groups(self._for_stages, count, self._gpu_bytes.__getitem__, room):
                if (gpus := min(self._most_stages, sum(self._gpus[i] for i in stages))) < least_gpus:
                    continue
                others = [i for i, host in enumerate(self._cluster) if host.holds_experts and i not in stages]
                for experts in _groups(others, size - count, lambda i: not self._cluster[i].gpus, room):
                    idle_gpus = sum(len(self._cluster[i].gpus) for i in experts)
                    ranks[stages, experts] = -gpus, -count, idle_gpus, stages, experts
        distinct: dict[object, tuple[_Group, _Group]] = {}
        for groups in sorted(ranks, key=ranks.__getitem__):
            distinct.setdefault(tuple(tuple(map(self._kind, group)) for group in groups), groups)
        return [*distinct.values()]

    def _kind(self, index: int) -> tuple[object, ...]:
        """Of hosts that are alike, only the first need be tried."""
        host = self._cluster[index]
        return (
            host.memory_bytes,
            host.pinned_limit,
            host.role,
            host.numa_nodes,
            self._gpus[index],
            self._gpu_bytes[index],
        )

    def _coverage(self, stages: _Group, experts: _Group) -> list[float]:
        """The memory for the stages and for the experts as multiples of the least that they need, the lower first."""
        in_ram = min(1, self._experts) if self._settings.experts_from_disk else self._experts
        for_experts = sum(self._expert_bytes[i] for i in stages + experts) / in_ram if in_ram else 1.0
        if self._on_gpus:
            for_stages = sum(self._gpu_bytes[i] for i in stages)
            if (whole := for_stages / (self._stages_need + self._experts)) >= 1:
                for_experts = max(for_experts, whole)
        else:
            for_stages = sum(self._cluster[i].memory_bytes for i in stages)
            in_all = sum(self._cluster[i].memory_bytes for i in stages + experts)
            for_experts = min(for_experts, in_all / (self._stages_need + in_ram))
        return sorted([for_stages / self._stages_need, for_experts])

    def _why_none(self) -> str:
        nodes, cluster = self._settings.nodes or 1, self._cluster
        has = f"the cluster has {counted(len(cluster), 'node')}"
        if len(cluster) < nodes:
            return f"the model is to run on {counted(nodes, 'node')}, but {has}; add nodes, or lower --nodes"
        if not self._for_stages:
            return f"no node may run stages: {has}, all with the role experts; add one with the role stages or any"
        holders = sum(host.holds_experts for host in cluster)
        return (
            f"--nodes {nodes} is more than can be used: {has}, of which "
            f"{min(len(self._for_stages), self._most_stages)} can run a stage{' on a GPU' * self._on_gpus} and "
            f"{holders} may hold experts; add nodes that may hold experts, or lower --nodes"
        )


def _stage_gpus(settings: Settings, host: Hardware) -> list[Gpu]:
    return [*host.usable_gpus] if host.runs_stages and settings.device != "cpu" else []


def _groups(hosts: Sequence[int], count: int, merit: Callable[[int], int], room: Callable[[int], int]) -> set[_Group]:
    """Each host alone, or else some of those with the most merit together with the roomiest of the rest."""
    if count > len(hosts):
        return set()
    if count == 1:
        return {(host,) for host in hosts}
    groups = set()
    for ranked in (sorted(hosts, key=lambda i: -merit(i)), sorted(hosts, key=lambda i: (-merit(i), -room(i)))):
        for kept in range(count + 1):
            roomiest = sorted(ranked[kept:], key=lambda i: -room(i))[: count - kept]
            groups.add(tuple(sorted(ranked[:kept] + roomiest)))
    return groups
