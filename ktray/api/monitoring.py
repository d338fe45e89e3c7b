"""The routes for probes, scrapers and the page's picture. A handler's docstring describes its route."""

import asyncio
from dataclasses import asdict

from starlette.requests import Request
from starlette.responses import Response

from ktray.api import metrics
from ktray.api.access import ApiKey
from ktray.api.dispatch import asked_model
from ktray.api.draining import Gate, draining_error
from ktray.api.endpoint import json_response
from ktray.api.errors import ApiError
from ktray.api.ledger import Counts
from ktray.api.models import Models
from ktray.api.refusal import refusal
from ktray.api.routes import Json
from ktray.errors import UnavailableError
from ktray.messages.generation import Health

PROBES = ("/health", "/health/live")  # which need no key
OF_ONE_MODEL = ("/health", "/stats")

_WORST_FIRST = ("failed", "loading", "recovering", "ok")
_NOT_READY = {"failed": "has failed", "loading": "is loading"}


class Monitoring:
    def __init__(self, models: Models, key: ApiKey | None, gate: Gate, counts: Counts) -> None:
        self._models, self._key, self._gate, self._counts = models, key, gate, counts
        self.routes = {
            "/health": self._health,
            "/health/live": self._live,
            "/stats": self._stats,
            "/metrics": self._metrics,
        }

    async def _health(self, request: Request) -> Response:
        """Whether every model takes requests, or the one that is named."""
        name = asked_model(request)
        models = [self._models.find(name)] if name else [*self._models]
        reports = await asyncio.gather(*(model.engine.health() for model in models))
        is_trusted = not self._key or self._key.opens(request.headers)
        shown = {model.name: _shown(health, is_trusted) for model, health in zip(models, reports, strict=True)}
        if self._gate.is_closed:
            return refusal(request.scope, draining_error(), {"status": "draining", "models": shown})
        body = {"status": min((health.status for health in reports), key=_WORST_FIRST.index), "models": shown}
        if problems := [_problem(name, health) for name, health in shown.items() if health["status"] in _NOT_READY]:
            return refusal(request.scope, ApiError.of(UnavailableError("; ".join(problems))), body)
        return json_response(body)

    async def _live(self, _: Request) -> Response:
        """Whether the router answers, whatever its models do."""
        return json_response({"status": "alive"})

    async def _stats(self, request: Request) -> Response:
        """A model's counters, and the layout of one of its replicas."""
        model = self._models.find(asked_model(request))
        return json_response(await model.engine.stats() | {"served": model.traffic.totals})

    async def _metrics(self, _: Request) -> Response:
        """The metrics of every model and replica, as Prometheus text."""
        return Response(await metrics.exposition(self._models, self._counts), media_type=metrics.MEDIA_TYPE)


def _shown(health: Health, is_trusted: bool) -> Json:
    """A cause may name files and hosts."""
    return asdict(health) if is_trusted else {"status": health.status, "progress": health.progress}


def _problem(name: str, shown: Json) -> str:
    problem = f"model {name!r} {_NOT_READY[shown['status']]}"
    return f"{problem}: {cause}" if (cause := shown.get("cause")) else problem
