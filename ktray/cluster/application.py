"""Binds the deployments into a Serve application."""

from typing import Any

from ray import serve

from ktray.api.access import ApiKey
from ktray.cluster.engine_deployment import EngineDeployment
from ktray.cluster.reporter import Reporter
from ktray.cluster.router_deployment import RouterDeployment
from ktray.settings import Settings

_OPTIONS: dict[str, Any] = {
    "ray_actor_options": {"num_cpus": 0},  # the cores belong to the experts
    "max_ongoing_requests": 100_000,  # the engine queues requests itself; Serve's default would cap the batch at 5
    "max_constructor_retry_count": 1,  # a model that did not load will not load the next time
    "logging_config": {"enable_access_log": False},
}


def bind_application(settings: Settings, report: Reporter, key: ApiKey | None = None) -> serve.Application:
    engine: Any = serve.deployment(name="Engine", health_check_period_s=2, **_OPTIONS)(EngineDeployment)
    router: Any = serve.deployment(name="Router", **_OPTIONS)(RouterDeployment)
    return router.bind(settings, key, report, engine.bind(settings, report))
