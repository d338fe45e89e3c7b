"""Reserves a node for one replica, and plans for the hardware found there."""

import asyncio
from dataclasses import replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ktray.cluster.failures import answer_of
from ktray.errors import PlanError
from ktray.models.model import Model
from ktray.planner.hardware import probe_hardware
from ktray.planner.plan import DeploymentPlan
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from ktray.weights.locate import locate_headers, locate_model

_RESERVATION_SECONDS = 60  # long enough for a replica that is being replaced to let go


def reserve(settings: Settings) -> PlacementGroup:
    """One bundle, so one node: the one with the most GPUs, and then the most CPUs."""

    def offer(node: dict[str, Any]) -> tuple[int, int]:
        resources = node["Resources"]
        return 0 if settings.device == "cpu" else int(resources.get("GPU", 0)), int(resources.get("CPU", 0))

    gpus, cpus = max(offer(node) for node in ray.nodes() if node["Alive"])
    if not cpus:
        raise PlanError("no node of the Ray cluster offers a CPU for the experts")
    bundle = {"CPU": min(cpus, settings.expert_threads or cpus), "GPU": min(gpus, settings.stage_count or gpus)}
    return placement_group([{name: float(amount) for name, amount in bundle.items() if amount}])


def inside(group: PlacementGroup) -> dict[str, Any]:
    """The group holds the resources. Its actors ask for none, as the plan gives each its cores and its GPU."""
    return {"num_cpus": 0, "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}


async def plan_for(settings: Settings, group: PlacementGroup) -> DeploymentPlan:
    bundle = group.bundle_specs[0]
    if not await asyncio.to_thread(group.wait, _RESERVATION_SECONDS):
        raise PlanError(
            f"no node of the Ray cluster has had {bundle} free for {_RESERVATION_SECONDS} s; "
            "stop what holds them, or ask for less with --expert-threads and --stages"
        )
    gpus = bundle.get("GPU", 0)
    task = ray.remote(_plan_here).options(**inside(group), num_gpus=gpus, max_retries=0)
    return await answer_of("the planner", task.remote(settings, gpus > 0))


def _plan_here(settings: Settings, has_gpus: bool) -> DeploymentPlan:
    """Ray shows a task only its own GPUs, unless it has none."""
    here = ray.get_runtime_context().get_node_id()
    (resources,) = (node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    hardware = replace(probe_hardware(), object_store_bytes=int(resources["object_store_memory"]))
    hardware = hardware if has_gpus else replace(hardware, gpus=())
    with locate_headers(settings.model) as headers:  # what does not fit is refused before it is downloaded
        plan = make_plan(settings, Model(headers, settings.rope_scaling), hardware)
    path = locate_model(settings.model)
    # A plan made from stand-ins must not run: they lack Llama 3's RoPE frequencies.
    return plan if path == headers else make_plan(settings, Model(path, settings.rope_scaling), hardware)
