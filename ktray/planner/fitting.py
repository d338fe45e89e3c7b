"""Sizes the KV pool and the chunks for one team of hosts."""

import bisect
import contextlib
import math
from dataclasses import dataclass, replace

from ktray.attention.spec import pages_for
from ktray.errors import PlanError
from ktray.experts.shard import check_from_disk
from ktray.models.model import Model
from ktray.models.spec import ModelSpec
from ktray.planner.cluster import Cluster
from ktray.planner.layout import lay_out
from ktray.planner.memory import measure_plan
from ktray.planner.object_store import short_store, smaller_chunks_note
from ktray.planner.plan import DeploymentPlan
from ktray.planner.spare import spare_bytes, spend_spare
from ktray.planner.teams import Team
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings, format_ranges

DEFAULT_KV_TOKENS = 32768
USEFUL_CONTEXT = 2048  # the default pool shrinks no further
_LARGER_CHUNKS = (4096, 2048, 1024)
_HOST_KEPT = 0.95  # of its free memory, whatever larger mailboxes would gain


def least_pages(settings: Settings, spec: ModelSpec) -> int:
    return pages_for(settings.kv_tokens or settings.context_length or min(USEFUL_CONTEXT, spec.context_length))


@dataclass(frozen=True)
class Fitter:
    model: Model
    sizes: WeightSizes
    team: Team
    cluster: Cluster

    def fits(self, plan: DeploymentPlan) -> bool:
        return plan.settings.nodes in (None, len(plan.hosts)) and measure_plan(plan, *self.cluster).fits

    def attempt(self, settings: Settings) -> DeploymentPlan:
        """It may not fit. Unless the pool's size is given, that shrinks as far as the context allows."""
        pages = pages_for(settings.kv_tokens or max(DEFAULT_KV_TOKENS, settings.context_length or 0))
        if whole := self._wholly_on_gpus(settings, pages):
            return whole
        plan, least = self._lay_out(settings, pages), least_pages(settings, self.model.spec)
        if settings.experts_from_disk and plan.host_expert_layers:
            check_from_disk(self.model.experts(plan.host_expert_layers[0]))
        if least == pages or self.fits(plan):
            return plan
        if not self.fits(smallest := self._lay_out(settings, least)):
            return smallest
        plan = self._lay_out(settings, self.most_pages(settings, least, pages))
        return replace(plan, notes=(*plan.notes, f"memory limits the KV pool to {plan.kv_tokens} tokens"))

    def most_pages(self, settings: Settings, least: int, most: int) -> int:
        """0 if even `least` are too many."""

        def overflows(pages: int) -> bool:
            return not self.fits(self._lay_out(settings, pages))

        if overflows(least):
            return 0
        return least + bisect.bisect(range(least + 1, most + 1), False, key=overflows)

    def with_larger_chunks(self, plan: DeploymentPlan) -> DeploymentPlan:
        """A GPU reads a layer's experts, over its link or from its own memory, once for all of a chunk's tokens."""
        settings = plan.settings
        all_remote = plan.shards and plan.remote_layers == plan.host_expert_layers
        too_large = None  # the largest plan that only the object store rules out
        for size in _LARGER_CHUNKS if plan.distinct_gpus and not settings.chunk_size and not all_remote else ():
            with contextlib.suppress(PlanError):
                changes = {"chunk_size": size, "gpu_expert_layers": format_ranges(plan.gpu_expert_layers) or None}
                larger = self._lay_out(settings.model_copy(update=changes), plan.pages)
                larger = replace(larger, object_store_limit=plan.object_store_limit)
                if not self._affords(larger, plan):
                    continue
                if not short_store(larger, self.cluster):
                    plan = replace(larger, settings=settings, notes=plan.notes)
                    break
                too_large = too_large or larger
        if too_large and too_large.max_tokens > plan.max_tokens:
            return replace(plan, notes=(*plan.notes, smaller_chunks_note(too_large, plan.max_tokens, self.cluster)))
        return plan

    def _affords(self, larger: DeploymentPlan, plan: DeploymentPlan) -> bool:
        if (larger.hosts, len(larger.stages)) != (plan.hosts, len(plan.stages)):
            return False
        before, memory = (measure_plan(each, *self.cluster) for each in (plan, larger))
        if not memory.fits or len(larger.remote_layers) > len(plan.remote_layers):
            return False
        if not plan.shards and any(spare_bytes(gpu) < 0 for gpu in memory.gpus):
            return False
        if sum(host.left for host in memory.hosts) < _HOST_KEPT * sum(host.left for host in before.hosts):
            return False
        stages = enumerate(spend_spare(larger, self.cluster).stages)
        return all(stage.stream_bytes for index, stage in stages if larger.has_local_experts(index))

    def _wholly_on_gpus(self, settings: Settings, pages: int) -> DeploymentPlan | None:
        """If the cache could hold every expert, there is no need for one, nor for shards."""
        cache, room = settings.cache_size, sum(gpu.free_bytes for gpu in Cluster(self.team.stage_hosts).gpus)
        if not room or room < sum(self.sizes.experts) or settings.device == "cpu" or settings.gpu_expert_layers:
            return None
        if (cache and cache.bytes is None and cache.share < 1) or self.team.expert_hosts:
            return None
        every = format_ranges(range(self.model.spec.layers))
        plan = self._lay_out(settings.model_copy(update={"gpu_expert_layers": every}), pages)
        gpus = measure_plan(plan, *self.cluster).gpus
        most = math.inf if cache is None or cache.bytes is None else cache.bytes
        roomy = all(spare_bytes(gpu) >= 0 and gpu.experts <= most for gpu in gpus)
        return replace(plan, settings=settings) if gpus and roomy and self.fits(plan) else None

    def _lay_out(self, settings: Settings, pages: int) -> DeploymentPlan:
        return lay_out(settings, self.model, self.sizes, self.team, self.cluster, pages)
