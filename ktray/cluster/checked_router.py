"""The router, with the checks that keep it from serving with an engine that it does not belong to."""

from collections.abc import Sequence
from typing import Any

from ray.serve.handle import DeploymentHandle

from ktray.api.access import ApiKey
from ktray.cluster.fingerprint import Fingerprint, fingerprint
from ktray.cluster.reporter import Reporter
from ktray.cluster.router_deployment import RouterDeployment
from ktray.errors import ModelError
from ktray.settings import Settings
from ktray.weights.locate import locate_model


class CheckedRouter(RouterDeployment):  # type: ignore[misc,valid-type]
    async def __init__(  # type: ignore[misc]
        self, models: Sequence[Settings], key: ApiKey | None, report: Reporter, *engines: DeploymentHandle[Any]
    ) -> None:
        with report.starting("the router"):
            fingerprints = [*map(_fingerprint, models)]
        await super().__init__(models, key, report, *map(_IdentifiedHandle, engines, fingerprints))
        with report.starting("the router"):
            for settings, before in zip(models, fingerprints, strict=True):
                if _fingerprint(settings) != before:
                    raise ModelError(f"{settings.model} changed during the load; load it once nothing writes to it")


def _fingerprint(settings: Settings) -> Fingerprint:
    return fingerprint(locate_model(settings.model, weights=False))


class _IdentifiedHandle:
    """A handle that tells the engine which files the router's tokenizer and template come from."""

    def __init__(self, handle: DeploymentHandle[Any], router_has: Fingerprint) -> None:
        self._handle, self._router_has = handle, router_has

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def options(self, **options: Any) -> "_IdentifiedHandle":
        return _IdentifiedHandle(self._handle.options(**options), self._router_has)

    def remote(self, *arguments: Any, **keywords: Any) -> Any:
        return self._handle.remote(*arguments, **keywords, router_has=self._router_has)

    def broadcast(self, method: str) -> Any:
        return self._handle.broadcast(method, **({"router_has": self._router_has} if method == "status" else {}))
