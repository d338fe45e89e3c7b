"""Checks a config before Serve stops anything for it, and finds out whether it can load beside the running one.

It runs in the application's builder. If that fails, Serve leaves every running replica as it is.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ktray.api.access import ApiKey
from ktray.chat.codec import load_codec
from ktray.cluster.board import free_gpu_bytes_before_load
from ktray.cluster.failures import explain, root_cause
from ktray.cluster.placement import Placement, cluster_hardware, place
from ktray.cluster.reporter import Reporter
from ktray.errors import KtrayError, PlanError
from ktray.messages.progress import Event, Waiting
from ktray.models.model import Model
from ktray.planner.hardware import Hardware
from ktray.planner.planner import LacksHardware, Planner
from ktray.settings import Settings
from ktray.weights.locate import locate_headers, locate_model

_RETRY_SECONDS = 3


def check_redeploy(models: Sequence[Settings]) -> bool:
    """Returns whether all new replicas fit beside the running ones. A first deploy is not checked."""
    actors: Any = ray.util.list_named_actors(all_namespaces=True) if ray.is_initialized() else []
    if not any(actor["namespace"] == "serve" and "#Engine" in actor["name"] for actor in actors):
        return False
    try:
        return asyncio.run(_check(models))
    except (KtrayError, RayError) as error:
        # Serve shows this kind of error without a traceback, and does not run the builder again.
        raise RayServeException(f"{explain(error, 'the check')}. What was running has not been stopped.") from None


async def _check(models: Sequence[Settings]) -> bool:
    replicas = sum(settings.most_replicas for settings in models)
    await _on_some_node(_read_routers_files, models)
    for settings in models:
        await _check_fits_alone(settings, replicas)
    return await _has_room(models, replicas)


async def _check_fits_alone(settings: Settings, replicas: int) -> None:
    """Plans for the cluster as it will be once the running replicas have gone. Nodes may still be joining."""
    deadline = time.monotonic() + settings.cluster_wait
    sharing = settings.model_copy(update={"max_replicas": replicas})  # the nodes are divided among all models
    while True:
        try:
            return await _on_some_node(_plan, settings, [*map(_as_if_idle, await cluster_hardware(sharing))])
        except LacksHardware:
            if time.monotonic() >= deadline:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


def _as_if_idle(host: Hardware) -> Hardware:
    gpus = (replace(gpu, free_bytes=max(gpu.free_bytes, free_gpu_bytes_before_load(gpu.uuid))) for gpu in host.gpus)
    return replace(host, gpus=tuple(gpus), available_bytes=None)


async def _has_room(models: Sequence[Settings], replicas: int) -> bool:
    """Reserves what each new replica needs, and gives it back."""
    placements: list[Placement] = []
    try:
        for settings in models:
            for _ in range(settings.replicas):
                placements.append(await place(settings, replicas, _NoWaiting()))
    except KtrayError:
        return False
    finally:
        for placement in placements:
            placement.release()
    return True


class _NoWaiting(Reporter):
    def __call__(self, event: Event) -> None:
        if isinstance(event, Waiting):
            raise LacksHardware(event.cause)


async def _on_some_node(function: Callable[..., None], *arguments: Any) -> None:
    """A file need only be on the node that Serve will choose, so one that some node can read is not refused."""
    errors = []
    for node in (node["NodeID"] for node in ray.nodes() if node["Alive"]):
        there = NodeAffinitySchedulingStrategy(node, soft=False)
        try:
            return await ray.remote(function).options(num_cpus=0, scheduling_strategy=there).remote(*arguments)
        except RayError as error:
            if isinstance(cause := root_cause(error), PlanError):
                raise cause from None
            errors.append(explain(error, "the check"))
    raise KtrayError("; ".join(dict.fromkeys(errors)))


def _read_routers_files(models: Sequence[Settings]) -> None:
    ApiKey.find(None, models[0].api_key_file)
    for settings in models:
        load_codec(locate_model(settings.model, weights=False), settings)


def _plan(settings: Settings, hosts: Sequence[Hardware]) -> None:
    with locate_headers(settings.model) as headers:
        Planner(Model(headers, settings.rope_scaling), *hosts).plan(settings)
