"""The router, with the checks that keep it from serving with an engine that it does not belong to."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ray import serve
from ray.serve._private.common import ReplicaState
from ray.serve.handle import DeploymentHandle

from ktray.api.access import ApiKey
from ktray.cluster.fingerprint import Fingerprint, fingerprint
from ktray.cluster.reporter import Reporter
from ktray.cluster.router_deployment import RouterDeployment
from ktray.errors import ModelError
from ktray.settings import Settings
from ktray.weights.locate import locate_model

_POLL_SECONDS = 0.5


class CheckedRouter(RouterDeployment):  # type: ignore[misc,valid-type]
    async def __init__(  # type: ignore[misc]
        self, models: Sequence[Settings], key: ApiKey | None, report: Reporter, *engines: DeploymentHandle[Any]
    ) -> None:
        with report.starting("the router"):
            fingerprints = [*map(_fingerprint, models)]
        await super().__init__(models, key, report, engines, fingerprints)
        with report.starting("the router"):
            for settings, before in zip(models, fingerprints, strict=True):
                if _fingerprint(settings) != before:
                    raise ModelError(f"{settings.model} changed during the load; load it once nothing writes to it")
            await _wait_for_new_engines([engine.deployment_name for engine in engines])


async def _wait_for_new_engines(names: Sequence[str]) -> None:
    """While the engines of an earlier deploy serve, so does their router. If the new ones fail, it is left in place."""
    context = serve.get_replica_context()
    while True:
        deployments = (await asyncio.to_thread(serve.status)).applications[context.app_name].deployments
        running = {name: each for name, each in deployments.items() if each.replica_states.get(ReplicaState.RUNNING)}
        engines = [running[name] for name in names if name in running and context.deployment in running]
        if any(engine.status == "DEPLOY_FAILED" for engine in engines):
            raise ModelError("the new model did not load, so the earlier router and model serve on")
        updating = (engine for engine in engines if engine.status == "UPDATING")
        if not any(engine.replica_states.get(ReplicaState.STARTING) for engine in updating):
            return
        await asyncio.sleep(_POLL_SECONDS)


def _fingerprint(settings: Settings) -> Fingerprint:
    return fingerprint(locate_model(settings.model, weights=False))
