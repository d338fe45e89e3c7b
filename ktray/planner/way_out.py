"""Looks for changes to the settings with which a refused model fits."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.errors import PlanError
from ktray.models.model import Model
from ktray.planner.checks import check_settings
from ktray.planner.cluster import Cluster
from ktray.planner.fitting import USEFUL_CONTEXT, Fitter, least_pages
from ktray.planner.layout import DEFAULT_CHUNK
from ktray.planner.memory import measure_plan
from ktray.planner.plan import DeploymentPlan
from ktray.planner.refusals import lacking_bytes
from ktray.planner.teams import Teams
from ktray.settings import Settings, format_ranges


def find_way_out(refused: DeploymentPlan, model: Model, cluster: Cluster) -> dict[str, Any]:
    """The fewest changes that are enough, each tried with the pool as asked for and then with a smaller one."""
    settings, sizes = refused.settings, refused.sizes

    def closest(settings: Settings, pages: int) -> Fitter | None:
        team, may_fit = Teams(settings, model.spec, sizes, cluster, pages).closest()
        return Fitter(model, sizes, team, cluster) if may_fit else None

    def fits(settings: Settings) -> bool:
        check_settings(settings, model.spec)
        fitter = closest(settings, least_pages(settings, model.spec))
        return fitter is not None and fitter.fits(fitter.attempt(settings))

    wanted = pages_for(settings.kv_tokens or settings.context_length or USEFUL_CONTEXT)
    useful = min(wanted, pages_for(USEFUL_CONTEXT))
    for least in (useful, 1):  # a pool that is of little use is offered only if there is no other
        for changes in _changes(refused, cluster):
            with contextlib.suppress(PlanError):
                changed = settings.model_copy(update=changes)
                if least == useful and fits(changed):
                    return changes
                fitter = closest(changed, least)
                if fitter and (tokens := PAGE_SIZE * fitter.most_pages(changed, least, wanted)):
                    shorter = {"context_length": tokens} if (settings.context_length or 0) > tokens else {}
                    pool = {"kv_tokens": tokens} if settings.kv_tokens or not shorter else {}
                    if fits(changed.model_copy(update=pool | shorter)):
                        return changes | pool | shorter
    return {}


def _changes(refused: DeploymentPlan, cluster: Cluster) -> Iterator[dict[str, Any]]:
    """Every combination, with those that cost the least speed first."""
    settings = refused.settings
    mild: list[dict[str, Any]] = []
    if settings.nodes and len(cluster) > 1:
        mild.append({"nodes": None})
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
    for drastic in ({}, *_experts_to_gpus(refused, cluster), disk, cpu, disk | cpu):
        for count in range(len(mild) + 1):
            for chosen in itertools.combinations(mild, count):
                yield {name: value for change in chosen for name, value in change.items()} | drastic


def _experts_to_gpus(plan: DeploymentPlan, cluster: Cluster) -> Iterator[dict[str, Any]]:
    """Enough layers to make up for what the hosts lack: first with a twentieth of them to spare, then with none."""
    hosts = measure_plan(plan, *cluster).hosts
    lacking, capacity = lacking_bytes(hosts), sum(host.capacity for host in hosts)
    freed = [*itertools.accumulate(plan.sizes.experts[layer] for layer in plan.host_expert_layers)]
    for spare in (capacity // 20, 0) if plan.distinct_gpus and freed and lacking else ():
        moved = plan.host_expert_layers[: bisect.bisect_left(freed, spare + lacking) + 1]
        yield {"gpu_expert_layers": format_ranges([*plan.gpu_expert_layers, *moved])}
