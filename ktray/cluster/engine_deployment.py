"""The engine as a Serve deployment."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from dataclasses import asdict, replace
from typing import Any

import ray
from prometheus_client import Metric
from ray import serve

from ktray.cluster.board import Board
from ktray.cluster.fingerprint import Fingerprint, same_model
from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.cluster.weight_guard import RESTART_ADVICE
from ktray.errors import KtrayError, RequestError, UnavailableError
from ktray.messages.generation import EngineLimits, Health, Output, Request
from ktray.planner.outline import outline
from ktray.planner.work import Work
from ktray.settings import Settings

# A replica that cannot load stays this long, with the cause in /health. Serve would try again without any pause.
_FAILED_SECONDS = 10


class EngineDeployment:
    """The constructor loads the model, so Serve calls the replica running only once it can answer."""

    _replica: Replica | None = None
    _is_shutting_down = False

    async def __init__(  # type: ignore[misc]
        self, settings: Settings, replicas: int, deploy_id: str, report: Reporter
    ) -> None:
        """`replicas` counts those of all the endpoint's models, which share the cluster."""
        context = serve.get_replica_context()
        label = report.label + f"replica {_rank()}: " * (settings.most_replicas > 1)
        report = replace(report, board=Board(context.app_name, context.deployment, deploy_id), label=label)
        try:
            with report.starting("the engine"):
                replica = Replica(settings, report, replicas, ray.get_runtime_context().current_actor)
                await replica.start()
        except KtrayError:
            await asyncio.sleep(_FAILED_SECONDS)
            raise
        self._replica, self._engine, self._plan = replica, replica.engine, replica.plan

    async def generate(
        self, request: Request, model: str, ticket: None = None, *, router_has: Fingerprint
    ) -> AsyncGenerator[Output, None]:
        """The router may be of another deploy, or have gone by the limits of a replica that had more memory."""
        if model != self._plan.settings.model:
            raise UnavailableError("the deployment is changing to another model")
        if mismatch := self._mismatch(router_has):
            raise UnavailableError(mismatch)
        room = self._plan.context_length - len(request.prompt)
        if room <= len(request.answered):
            raise RequestError(f"This model's maximum context length is now {self._plan.context_length} tokens.")
        request = request if request.max_tokens <= room else replace(request, max_tokens=room)
        assert self._replica
        try:
            async with contextlib.aclosing(self._replica.generate(request)) as outputs:
                async for output in outputs:
                    yield output
        except UnavailableError as error:
            if self._is_shutting_down:  # after an `UnavailableError`, the router would look for another replica
                raise KtrayError(str(error)) from None
            raise

    async def end_requests(self) -> None:
        """For a shutdown that can wait no longer. Their clients get an error instead of a broken connection."""
        self._is_shutting_down = True
        self._engine.fail("the server is shutting down, and could not finish this answer")

    async def status(self, *, router_has: Fingerprint) -> tuple[str, Health, EngineLimits]:
        assert self._replica
        mismatch = self._mismatch(router_has)
        health = Health("failed", 0, mismatch) if mismatch else self._replica.reported_health()
        return self._plan.settings.model, health, self._limits()

    async def stats(self) -> dict[str, Any]:
        assert self._replica
        assert self._replica.crew.rates
        others = {
            "rank": _rank(),
            "restarts": self._replica.restarts,
            "rates": asdict(self._replica.crew.rates),
            "work": asdict(Work.of(self._plan)),
            "deployment": outline(self._plan),
        }
        return asdict(await self._replica.stats()) | asdict(self._limits()) | others

    async def metrics(self) -> list[Metric]:
        return self._engine.metrics.collect(_rank())

    async def check_health(self) -> None:
        """Serve calls this and the next, and replaces a replica that keeps failing this one."""
        self._engine.check()

    async def record_routing_stats(self) -> dict[str, bool]:
        return {"recovering": bool(self._replica and self._replica.health.status != "ok")}

    def _mismatch(self, router_has: Fingerprint) -> str | None:
        """Says so if the router took its tokenizer and template from another model than this replica has loaded."""
        assert self._replica
        if same_model(router_has, self._replica.crew.weights.fingerprint):
            return None
        return (
            f"the router and the engine have read different versions of {self._plan.settings.model}; "
            f"give every node the same files, and {RESTART_ADVICE}"
        )

    def _limits(self) -> EngineLimits:
        return EngineLimits(self._plan.context_length, self._plan.model.vocab_size)

    def __del__(self) -> None:
        if self._replica:
            self._replica.close()


def _rank() -> int:
    """Serve numbers the replicas anew when it removes one."""
    return serve.get_replica_context().rank.rank
