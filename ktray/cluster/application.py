"""Binds the deployments into a Serve application."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from ktray.api.access import ApiKey
from ktray.cluster.checked_router import CheckedRouter
from ktray.cluster.engine_deployment import EngineDeployment
from ktray.cluster.replica_chooser import ReplicaChooser
from ktray.cluster.reporter import Reporter
from ktray.settings import Settings

ROUTER = "Router"


def bind_application(
    models: Sequence[Settings], report: Reporter, key: ApiKey | None = None, has_room_for_both: bool = False
) -> serve.Application:
    """With `has_room_for_both`, the replicas of an earlier deploy serve until these have loaded."""
    common: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0},  # the cores belong to the experts
        "max_ongoing_requests": 100_000,  # the engine queues requests itself; Serve's default would cap the batch at 5
        "max_constructor_retry_count": 1,  # a model that did not load will not load the next time
        "logging_config": {"enable_access_log": False},
        "graceful_shutdown_timeout_s": models[0].drain_timeout,
        "graceful_shutdown_wait_loop_s": 0.5,
    }
    replicas, engines = sum(settings.most_replicas for settings in models), []
    deploy_id = secrets.token_hex(8)
    for settings, name in zip(models, engine_names(models), strict=True):
        options = common | _engine_options(settings, has_room_for_both)
        engine: Any = serve.deployment(name=name, **options)(EngineDeployment)
        label = f"{settings.served_name}: " if models[1:] else ""
        engines.append(engine.bind(settings, replicas, deploy_id, replace(report, label=label)))
    router: Any = serve.deployment(name=ROUTER, max_surge_percent=100, **common)(CheckedRouter)
    return router.bind(models, key, report, *engines)


def engine_names(models: Sequence[Settings]) -> list[str]:
    """Serve makes file names of them."""
    names = ["Engine-" + re.sub(r"[^\w.-]", "_", settings.served_name, flags=re.ASCII)[:100] for settings in models]
    names = [name if names.count(name) == 1 else f"{name}-{number}" for number, name in enumerate(names, 1)]
    return names if models[1:] else ["Engine"]


def _engine_options(settings: Settings, has_room_for_both: bool) -> dict[str, Any]:
    """A request counts as ongoing while it queues in the engine, so more than a batch of them means a queue."""
    period = 2 if settings.most_replicas > 1 else 3600
    routing: dict[str, Any] = {"request_router_class": ReplicaChooser, "request_routing_stats_period_s": period}
    options: dict[str, Any] = {"health_check_period_s": 2, "request_router_config": RequestRouterConfig(**routing)}
    # All are replaced at once. A new replica may need what any old one holds, and Serve would stop none meanwhile.
    options |= {"rolling_update_percentage": 1.0, "max_surge_percent": 100 if has_room_for_both else 0}
    if settings.most_replicas == settings.replicas:
        return options | {"num_replicas": settings.replicas}
    bounds = {"min_replicas": settings.replicas, "max_replicas": settings.most_replicas}
    return options | {"autoscaling_config": bounds | {"target_ongoing_requests": settings.max_batch_size}}
