"""Spends the GPU memory that a plan leaves free: first on buffers to stream experts through, then on a cache."""

import bisect
import itertools
import statistics
from dataclasses import replace
from typing import Any

from ktray.experts.sources import STREAM_BUFFERS
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Gpu
from ktray.planner.memory import Budget, measure_plan
from ktray.planner.plan import DeploymentPlan

# Left free, for the allocator's rounding and for a desktop that grows.
_MARGIN_BYTES, _MARGIN_SHARE = 384 << 20, 0.02
# The buffers keep the link busy while attention runs. For that, a little more than a layer is always enough.
_RING_LAYERS = 1.25
_RING_BYTES, _RING_SHARE = (1 << 30, 2 << 30), 1 / 8  # and that share of the spare memory, within those bounds
_PINNED_MARGIN = 256 << 20
_ALIGNMENT = 256


def spare_bytes(budget: Budget) -> int:
    return budget.left - _MARGIN_BYTES - int(_MARGIN_SHARE * budget.capacity)


def with_given_cache(plan: DeploymentPlan) -> DeploymentPlan:
    """With the cache that the settings ask for, whether or not it fits."""
    cache, experts = plan.settings.cache_size, plan.model.routing.experts
    if cache is None:
        return plan
    for gpu in _helping_gpus(plan):
        slots = int(cache.share * experts) if cache.bytes is None else cache.bytes // _slot_bytes(plan, gpu)
        plan = _changed(plan, gpu, cached_experts=min(experts, slots))
    return plan


def spend_spare(plan: DeploymentPlan, cluster: Cluster) -> DeploymentPlan:
    """`plan` fits, and so does the result."""
    for gpu in _helping_gpus(plan):
        plan = _spend_on(plan, gpu, cluster)
    return plan


def _spend_on(plan: DeploymentPlan, gpu: Gpu, cluster: Cluster) -> DeploymentPlan:
    settings, experts = plan.settings, plan.model.routing.experts
    stages = _helped_stages(plan, gpu)
    streams = settings.expert_streaming and not settings.experts_from_disk
    caches = settings.cache_size is None
    if not (streams or caches or plan.stages[stages[0]].cached_experts):
        return plan

    # With a byte to stream through, the plan counts all else that computing experts on the GPU takes.
    ready = _changed(plan, gpu, stream_bytes=1)
    for index in stages if settings.cuda_registration and not settings.experts_from_disk else ():
        sizes = [*itertools.accumulate(plan.sizes.experts[layer] for layer in plan.host_layers_of(index))]
        pinnable = _pinnable_bytes(ready, plan.stages[index].host, cluster)
        ready = _with_stage(ready, index, pinned_layers=bisect.bisect(sizes, pinnable))
    memory = measure_plan(ready, *cluster)
    budget = memory.gpus[[*dict.fromkeys(stage.gpu for stage in plan.stages)].index(gpu)]
    room = max(0, spare_bytes(budget)) if memory.fits else 0

    layer = max(plan.sizes.experts[layer] for index in stages for layer in plan.host_layers_of(index))
    least = -(-layer // experts // _ALIGNMENT) * _ALIGNMENT
    wanted = int(min(_RING_LAYERS * layer, statistics.median([*_RING_BYTES, _RING_SHARE * room])))
    buffer = min(max(least, wanted // STREAM_BUFFERS), room // len(stages) // STREAM_BUFFERS)
    buffer -= buffer % _ALIGNMENT
    ring = STREAM_BUFFERS * buffer if streams and buffer >= least else 0
    ready = _changed(ready, gpu, stream_bytes=ring)
    if caches:
        slots = (room - len(stages) * ring) // _slot_bytes(plan, gpu)
        ready = _changed(ready, gpu, cached_experts=min(experts, slots))
    if streams and not ring:
        note = f"{budget.name} has no memory left to stream experts through, so long prompts will be slower"
        plan, ready = (replace(each, notes=(*each.notes, note)) for each in (plan, ready))
    return ready if memory.fits and ready.gpu_share(stages[0]).computes else plan


def _pinnable_bytes(plan: DeploymentPlan, host: int, cluster: Cluster) -> int:
    """Of further experts. A host that is short of memory can drop pages of the model's file, but not pinned ones."""
    memory, available = measure_plan(plan, *cluster), cluster.named(plan.hosts)[host].available_bytes
    ram, pinned = memory.hosts[host], memory.pinned[host]
    for_experts = (available or ram.capacity) - (ram.used - ram.experts)
    return min(pinned.left, for_experts - pinned.experts) - _PINNED_MARGIN


def _helping_gpus(plan: DeploymentPlan) -> list[Gpu]:
    """Those whose stages have experts in host memory, and can reach that memory."""
    gpus = (stage.gpu for index, stage in enumerate(plan.stages) if plan.has_local_experts(index))
    return [*dict.fromkeys(filter(None, gpus))] if plan.settings.shared_memory else []


def _helped_stages(plan: DeploymentPlan, gpu: Gpu) -> list[int]:
    return [index for index, stage in enumerate(plan.stages) if stage.gpu == gpu and plan.has_local_experts(index)]


def _slot_bytes(plan: DeploymentPlan, gpu: Gpu) -> int:
    """For one expert of each layer."""
    return sum(map(plan.slot_bytes, _helped_stages(plan, gpu)))


def _changed(plan: DeploymentPlan, gpu: Gpu, **changes: Any) -> DeploymentPlan:
    for index in _helped_stages(plan, gpu):
        plan = _with_stage(plan, index, **changes)
    return plan


def _with_stage(plan: DeploymentPlan, index: int, **changes: Any) -> DeploymentPlan:
    stages = (replace(stage, **changes) if i == index else stage for i, stage in enumerate(plan.stages))
    return replace(plan, stages=tuple(stages))
