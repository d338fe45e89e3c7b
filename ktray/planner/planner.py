"""Makes the deployment plan. What cannot fit is refused here, before a weight is read."""

import bisect
import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.errors import PlanError, format_bytes
from ktray.experts.shard import check_from_disk
from ktray.models.model import Model
from ktray.planner.hardware import Hardware
from ktray.planner.layout import DEFAULT_CHUNK, lay_out
from ktray.planner.memory import Memory, measure_plan
from ktray.planner.plan import DeploymentPlan
from ktray.planner.spare import spare_bytes, spend_spare
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings, as_options, format_ranges

DEFAULT_KV_TOKENS = 32768
_LARGER_CHUNKS = (4096, 2048, 1024)
_HOST_KEPT = 0.95  # of its free memory, whatever larger mailboxes would gain
_RAM_POOLS, _RAM_SHARE = 4, 1 / 4  # the prefix cache's default: so many KV pools, within that share of what is free
_USEFUL_CONTEXT = 2048  # a way out that leaves less is offered only if there is no other


class LacksHardware(PlanError):
    """More nodes, GPUs or memory could cure it."""


class DoesNotFit(LacksHardware):
    """`way_out` holds changes to the settings that are known to make it fit, if any do."""

    plan: DeploymentPlan
    way_out: dict[str, Any]


def make_plan(settings: Settings, model: Model, *hosts: Hardware) -> DeploymentPlan:
    return Planner(model, *hosts).plan(settings)


class Planner:
    def __init__(self, model: Model, *hosts: Hardware) -> None:
        self.model, self.hardware, self.sizes = model, hosts[0], WeightSizes.of(model)

    def plan(self, settings: Settings) -> DeploymentPlan:
        plan = self._attempt(settings)
        memory = self.memory(plan)
        if not memory.fits:
            way_out = self._way_out(plan)
            advice = f"it fits with {' '.join(as_options(way_out))}" if way_out else "use a smaller quant or model"
            refusal = DoesNotFit("; ".join([*_shortfalls(memory), advice]))
            refusal.plan, refusal.way_out = plan, way_out
            raise refusal
        plan = self._with_larger_chunks(plan)
        notes = *plan.notes, *self._warnings(plan, self.memory(plan))
        return self._with_ram_cache(spend_spare(replace(plan, notes=notes), self.hardware))

    def memory(self, plan: DeploymentPlan) -> Memory:
        return measure_plan(plan, self.hardware)

    def host_bytes(self, plan: DeploymentPlan) -> list[int]:
        """The host memory that is planned on each of `plan.hosts`."""
        return [self.memory(plan).host.used]

    def _attempt(self, settings: Settings) -> DeploymentPlan:
        """It may not fit. Unless the pool's size is given, that shrinks as far as the context allows."""
        context, kv_tokens, limit = settings.context_length, settings.kv_tokens, self.model.spec.context_length
        if context and context > limit:
            raise PlanError(f"--context-length {context} is beyond the model's limit of {limit}; see --rope-scaling")
        if context and kv_tokens and context > pages_for(kv_tokens) * PAGE_SIZE:
            raise PlanError(
                f"--context-length {context} does not fit a pool of --kv-tokens {kv_tokens}; "
                "lower the first or raise the second"
            )
        pages = pages_for(kv_tokens or max(DEFAULT_KV_TOKENS, context or 0))
        if whole := self._wholly_on_gpus(settings, pages):
            return whole
        plan = self._lay_out(settings, pages)
        if settings.experts_from_disk and plan.host_expert_layers:
            check_from_disk(self.model.experts(plan.host_expert_layers[0]))
        if kv_tokens or self.memory(plan).fits:
            return plan
        least = pages_for(context or min(_USEFUL_CONTEXT, limit))
        if not (pages := self._most_pages(settings, least, pages)):
            return self._lay_out(settings, least)
        plan = self._lay_out(settings, pages)
        return replace(plan, notes=(*plan.notes, f"memory limits the KV pool to {plan.kv_tokens} tokens"))

    def _wholly_on_gpus(self, settings: Settings, pages: int) -> DeploymentPlan | None:
        """If the cache could hold every expert, there is no need for one, nor for shards."""
        cache = settings.cache_size
        if not self.hardware.gpus or settings.gpu_expert_layers or (cache and cache.bytes is None and cache.share < 1):
            return None
        every = format_ranges(range(self.model.spec.layers))
        plan = self._lay_out(settings.model_copy(update={"gpu_expert_layers": every}), pages)
        memory, most = self.memory(plan), math.inf if cache is None or cache.bytes is None else cache.bytes
        roomy = all(spare_bytes(gpu) >= 0 and gpu.experts <= most for gpu in memory.gpus)
        return replace(plan, settings=settings) if memory.gpus and memory.fits and roomy else None

    def _with_larger_chunks(self, plan: DeploymentPlan) -> DeploymentPlan:
        """A GPU reads a layer's experts, over its link or from its own memory, once for all of a chunk's tokens."""
        settings, host_left = plan.settings, self.memory(plan).host.left
        for size in _LARGER_CHUNKS if plan.distinct_gpus and not settings.chunk_size else ():
            with contextlib.suppress(PlanError):
                changes = {"chunk_size": size, "gpu_expert_layers": format_ranges(plan.gpu_expert_layers) or None}
                larger = self._lay_out(settings.model_copy(update=changes), plan.pages)
                memory, store = self.memory(larger), self.hardware.object_store_bytes or math.inf
                if larger.object_store_bytes > store or len(larger.stages) != len(plan.stages):
                    continue
                if not plan.shards and any(spare_bytes(gpu) < 0 for gpu in memory.gpus):
                    continue
                if memory.fits and memory.host.left >= _HOST_KEPT * host_left:
                    stages = enumerate(spend_spare(larger, self.hardware).stages)
                    if all(stage.stream_bytes for index, stage in stages if larger.host_layers_of(index)):
                        return replace(larger, settings=settings, notes=plan.notes)
        return plan

    def _with_ram_cache(self, plan: DeploymentPlan) -> DeploymentPlan:
        if plan.settings.cache_ram_bytes is not None:
            return plan
        host = self.memory(plan).host
        free = max(0, min(host.capacity, self.hardware.available_bytes or host.capacity) - host.used)
        return replace(plan, ram_pages=min(_RAM_POOLS * plan.pages, int(_RAM_SHARE * free) // plan.whole_page_bytes))

    def _lay_out(self, settings: Settings, pages: int) -> DeploymentPlan:
        return lay_out(settings, self.model, self.hardware, self.sizes, pages)

    def _most_pages(self, settings: Settings, least: int, most: int) -> int:
        """0 if even `least` are too many."""

        def overflows(pages: int) -> bool:
            return not self.memory(self._lay_out(settings, pages)).fits

        if overflows(least):
            return 0
        return least + bisect.bisect(range(least + 1, most + 1), False, key=overflows)

    def _way_out(self, refused: DeploymentPlan) -> dict[str, Any]:
        """The fewest changes that are enough, each tried with the pool as asked for and then with a smaller one."""
        settings = refused.settings
        wanted = pages_for(settings.kv_tokens or settings.context_length or _USEFUL_CONTEXT)
        for least in (min(wanted, pages_for(_USEFUL_CONTEXT)), 1):
            for changes in self._changes(refused):
                with contextlib.suppress(PlanError):
                    changed = settings.model_copy(update=changes)
                    if self.memory(self._attempt(changed)).fits:
                        return changes
                    if tokens := PAGE_SIZE * self._most_pages(changed, least, wanted):
                        shorter = {"context_length": tokens} if (settings.context_length or 0) > tokens else {}
                        pool = {"kv_tokens": tokens} if settings.kv_tokens or not shorter else {}
                        if self.memory(self._attempt(changed.model_copy(update=pool | shorter))).fits:
                            return changes | pool | shorter
        return {}

    def _changes(self, refused: DeploymentPlan) -> Iterator[dict[str, Any]]:
        """Every combination, with those that cost the least speed first."""
        settings = refused.settings
        mild: list[dict[str, Any]] = []
        if settings.layer_split or settings.stages:
            mild.append({name: None for name in ("layer_split", "stages") if getattr(settings, name)})
        if any(stage.cached_experts for stage in refused.stages):
            mild.append({"gpu_expert_cache": None})
        if refused.ram_pages:
            mild.append({"cache_ram": None})
        if settings.gpu_expert_layers:
            mild.append({"gpu_expert_layers": None})
        if (settings.chunk_size or DEFAULT_CHUNK) > 128:
            mild.append({"chunk_size": 128})
        if settings.max_batch_size > 2:
            mild.append({"max_batch_size": 2})
        if settings.kv_dtype != "fp8":
            mild.append({"kv_dtype": "fp8"})
        disk, cpu = {"experts_from_disk": True}, {"device": "cpu"}
        for drastic in ({}, *self._experts_to_gpus(refused), disk, cpu, disk | cpu):
            for count in range(len(mild) + 1):
                for chosen in itertools.combinations(mild, count):
                    yield {name: value for change in chosen for name, value in change.items()} | drastic

    def _experts_to_gpus(self, plan: DeploymentPlan) -> Iterator[dict[str, Any]]:
        """Enough layers to make up for what the host lacks: first with a twentieth of it to spare, then with none."""
        host = self.memory(plan).host
        freed = [*itertools.accumulate(self.sizes.experts[layer] for layer in plan.host_expert_layers)]
        for spare in (host.capacity // 20, 0) if plan.distinct_gpus and freed and host.left < 0 else ():
            moved = plan.host_expert_layers[: bisect.bisect_left(freed, spare - host.left) + 1]
            yield {"gpu_expert_layers": format_ranges([*plan.gpu_expert_layers, *moved])}

    def _warnings(self, plan: DeploymentPlan, memory: Memory) -> Iterator[str]:
        if plan.settings.experts_from_disk and plan.shards:
            experts = sum(self.sizes.experts[layer] for layer in plan.host_expert_layers)
            yield (
                f"{format_bytes(experts)} of experts are read from disk as tokens need them, with "
                f"{format_bytes(memory.host.left)} of RAM to cache them: expect it to be slow"
            )
        cache = plan.settings.cache_size
        if cache and (cache.share or cache.bytes) and plan.shards and not any(s.cached_experts for s in plan.stages):
            cause = "it is too small for one expert of each layer" if plan.distinct_gpus else "no GPU is in use"
            yield f"--gpu-expert-cache {plan.settings.gpu_expert_cache} does nothing, as {cause}"
        if plan.settings.cache_ram_bytes and not plan.ram_pages:
            size = format_bytes(plan.whole_page_bytes)
            yield f"--cache-ram {plan.settings.cache_ram} does nothing, as one page takes {size}"
        if memory.host.used > (available := self.hardware.available_bytes or memory.host.used):
            yield (
                f"the host needs {format_bytes(memory.host.used)}, but other programs leave only "
                f"{format_bytes(available)}: stop them, or it may run out of memory"
            )
        stretched = plan.settings.rope_scaling and not plan.settings.context_length
        if stretched and plan.context_length < plan.model.context_length:
            yield f"the KV pool limits the context; for all of it, add --context-length {plan.model.context_length}"
        for node in memory.nodes:
            if node.left < 0:
                yield f"{node.name} lacks {format_bytes(-node.left)}, so some of its experts will be slower to read"


def _shortfalls(memory: Memory) -> Iterator[str]:
    for budget in memory.limits:
        if budget.left < 0:
            kv = f", {format_bytes(budget.kv)} of it for KV," if budget.kv else ""
            yield (
                f"{budget.name} is {format_bytes(-budget.left)} short: it needs {format_bytes(budget.used)}{kv} "
                f"and has {format_bytes(budget.capacity)}"
            )
