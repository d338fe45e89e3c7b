"""Which layers each stage has."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ktray.planner.memory import graph_bytes_per_layer, stage_base_bytes
from ktray.planner.plan import DeploymentPlan
from ktray.settings import parse_counts

_UNLIMITED = 2.0**60

# Of a run of layers, in order of importance: bytes that overflow, bytes of remote experts, and unevenness.
_Cost = Callable[[int, int], tuple[float, float, float]]


@dataclass(frozen=True)
class _Demand:
    """What runs of layers need on their stage's device."""

    before: tuple[int, ...]  # each layer and the end, without the embedding and the head
    embedding: int
    head: int
    whole: int  # both, on one stage

    def of(self, start: int, stop: int) -> int:
        last = stop == len(self.before) - 1
        ends = self.head * last if start else self.whole if last else self.embedding
        return self.before[stop] - self.before[start] + ends


def even_split(plan: DeploymentPlan) -> list[range]:
    """Runs of at least one layer that fit the stages' GPUs if any do, and fill them as evenly as can be."""
    if plan.settings.layer_split:
        return _runs([0, *itertools.accumulate(parse_counts(plan.settings.layer_split))])
    return [*_balanced(_demand(plan), _device_rooms(plan), range(plan.model.layers))]


def local_split(plan: DeploymentPlan, ram: Sequence[int], holds_experts: Sequence[bool]) -> list[range]:
    """Like `even_split`, but it first keeps as many experts on their stages' hosts as the `ram` of those allows."""
    demand, device_rooms = _demand(plan), _device_rooms(plan)
    rooms = [
        tuple(room for room, stage in zip(device_rooms, plan.stages, strict=True) if stage.host == host)
        for host in range(len(ram))
    ]
    costs = [_host_cost(plan, demand, *host) for host in zip(rooms, ram, holds_experts, strict=True)]
    spans = _cheapest(range(plan.model.layers), costs, [*map(len, rooms)])
    return [run for own, span in zip(rooms, spans, strict=True) for run in _balanced(demand, own, span)]


def _demand(plan: DeploymentPlan) -> _Demand:
    sizes, each = plan.sizes, plan.kv_bytes_per_layer + graph_bytes_per_layer(plan)
    layers = (size + each + sizes.experts[i] * (i in plan.gpu_expert_layers) for i, size in enumerate(sizes.layers))
    whole = sizes.ends(range(plan.model.layers))
    return _Demand((0, *itertools.accumulate(layers)), sizes.embedding, sizes.head, whole)


def _device_rooms(plan: DeploymentPlan) -> tuple[float, ...]:
    gpus = [stage.gpu for stage in plan.stages]
    return tuple(
        gpu.free_bytes / gpus.count(gpu) - stage_base_bytes(plan, stage) if gpu else _UNLIMITED
        for stage, gpu in enumerate(gpus)
    )


@functools.lru_cache(maxsize=256)  # a search meets the same GPUs beside many different hosts for the experts
def _balanced(demand: _Demand, rooms: tuple[float, ...], layers: range) -> tuple[range, ...]:
    def cost(room: float, start: int, stop: int) -> tuple[float, float, float]:
        need = demand.of(start, stop)
        return max(0, need - room), 0, need**2 / max(room, 1)

    return tuple(_cheapest(layers, [functools.partial(cost, room) for room in rooms], [1] * len(rooms)))


def _host_cost(plan: DeploymentPlan, demand: _Demand, rooms: Sequence[float], ram: int, holds_experts: bool) -> _Cost:
    layers, on_cpu = plan.model.layers, not plan.distinct_gpus
    cached, room = plan.host_slots * plan.page_bytes, max(sum(rooms), 1)
    sizes = plan.resident_expert_bytes
    experts = [0, *itertools.accumulate(sizes.get(layer, 0) for layer in range(layers))]

    @functools.cache
    def last_start(start: int) -> int:
        """Of the host's last stage, if the others take all that they can."""
        for own in rooms[:-1]:
            stops = range(start + 2, layers)
            start += 1 + bisect.bisect(stops, own, key=functools.partial(demand.of, start))
        return start

    def cost(start: int, stop: int) -> tuple[float, float, float]:
        need = demand.of(start, stop)
        left = ram - (stop - start) * cached - need * on_cpu
        overflow = max(0, demand.of(min(last_start(start), stop - 1), stop) - rooms[-1]) + max(0, -left)
        local = bisect.bisect(experts, experts[start] + max(0, left) * holds_experts, start, stop + 1) - 1
        return overflow, experts[stop] - experts[local], need**2 / room

    return cost


def _cheapest(layers: range, costs: Sequence[_Cost], least: Sequence[int]) -> list[range]:
    """A run for each of `costs`, with no fewer layers than its `least`."""
    # For each number of layers given out so far: the sums of the costs, and the cuts.
    best: dict[int, tuple[float, float, float, list[int]]] = {layers.start: (0, 0, 0, [layers.start])}
    for part, (cost, fewest) in enumerate(zip(costs, least, strict=True), 1):
        first = layers.stop if part == len(costs) else layers.start + sum(least[:part])
        extended = {}
        for stop in range(first, layers.stop - sum(least[part:]) + 1):
            choices = []
            for start, (overflow, remote, unevenness, cuts) in best.items():
                if start + fewest > stop:
                    break
                more = cost(start, stop)
                choices.append((overflow + more[0], remote + more[1], unevenness + more[2], cuts))
            overflow, remote, unevenness, cuts = min(choices)
            extended[stop] = overflow, remote, unevenness, [*cuts, stop]
        best = extended
    return _runs(best[layers.stop][3])


def _runs(cuts: Sequence[int]) -> list[range]:
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]
