"""The router's client for all replicas of one model. It carries a stream on when its replica goes."""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from ray.exceptions import RayError, RayTaskError, TaskCancelledError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ktray.api.errors import DisconnectError
from ktray.cluster.balancer import Balancer, Ticket
from ktray.cluster.board import Board
from ktray.cluster.failures import explain
from ktray.cluster.fingerprint import Fingerprint
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import EngineLimits, Health, Output, Request
from ktray.settings import Settings

_ANSWER_SECONDS = 4  # for a replica to say how it is
_BUSY_SECONDS = 0.5  # that /health waits for that, if a replica has lately shown that it is alive
_STATS_SECONDS = 60  # a busy GPU may be slow to say what it holds
_LIMITS_SECONDS = 60  # a new replica plans afresh, and no request may have noticed it
_POLL_SECONDS = 2
# That a request waits for a replica to load: one that has had none yet, and one that has lost its own.
_ADMISSION_SECONDS, _RESUMING_SECONDS = 60, 1800
_MOST_RESUMES = 3  # it may be the request that brings them down


class _ReplicaGone(UnavailableError):
    pass


class EngineHandle:
    """An `EngineClient`."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings, router_has: Fingerprint) -> None:
        """`router_has` tells the engine which files the router's tokenizer and template come from."""
        self._router_has = router_has
        self._handle, self._name, self._model = handle, settings.served_name, settings.model
        self._generate = handle.options(method_name="generate", stream=True)
        self._board, self._balancer = Board(handle.app_name, handle.deployment_name), Balancer()
        self._limits: EngineLimits | None = None
        self._survey: asyncio.Future[Health] | None = None
        self._surveyed_at = 0.0
        self._last_health: Health | None = None
        self._heard_at = 0.0  # of the latest output or survey
        self._resumed = 0

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        cached: int | None = None
        for resumes in range(_MOST_RESUMES + 1):
            answered = [*request.answered]
            try:
                seconds = _RESUMING_SECONDS if resumes else _ADMISSION_SECONDS
                async with contextlib.aclosing(self._from_one_replica(request, seconds)) as outputs:
                    async for output in outputs:
                        answered += output.tokens
                        cached = output.cached_tokens if cached is None else cached
                        yield replace(output, cached_tokens=cached) if resumes else output
                        if output.finish_reason:
                            return
                return
            except _ReplicaGone as error:
                if resumes == _MOST_RESUMES or (await self._fresh_health()).status == "failed":
                    raise UnavailableError(str(error)) from None
            self._resumed += 1
            if answered:
                request = replace(request, answered=tuple(answered), prompt_logprobs=None)

    async def limits(self) -> EngineLimits:
        """Remembered, since asking would add milliseconds to every first token."""
        if self._limits is None:
            health = await self._fresh_health()
            if self._limits is None:
                raise _unavailable(health)
        elif time.monotonic() > self._surveyed_at + _LIMITS_SECONDS:
            self._start_survey()
        return self._limits

    async def health(self) -> Health:
        """A busy replica may be slow to answer, and is then taken to be as it last was."""
        survey = self._start_survey()
        await asyncio.wait([survey], timeout=_BUSY_SECONDS)
        if self._last_health and time.monotonic() < self._heard_at + _ANSWER_SECONDS:
            return self._last_health
        return await asyncio.shield(survey)

    async def stats(self) -> dict[str, Any]:
        """Of the first replica."""
        if not (answers := await self._ask_all("stats", _STATS_SECONDS)):
            raise _unavailable(await self._fresh_health())
        return min(answers, key=lambda stats: stats["rank"]) | {"replicas": len(answers)}

    async def metrics(self) -> list[Metric]:
        meaning = "Times that a request went on with another replica."
        resumed = CounterMetricFamily("ktray:resumed_requests", meaning, labels=["model_name"])
        resumed.add_metric([self._name], self._resumed)
        return [resumed, *(family for own in await self._ask_all("metrics", _ANSWER_SECONDS) for family in own)]

    async def _from_one_replica(self, request: Request, seconds: float) -> AsyncGenerator[Output, None]:
        ticket = Ticket(self._balancer, request)
        outputs: Any = self._generate.remote(request, self._model, ticket=ticket, router_has=self._router_has)
        finished = False
        try:
            output = await self._first_of(outputs, ticket, seconds)
            while output is not None:
                finished, self._heard_at = output.finish_reason is not None, time.monotonic()
                yield output
                output = await anext(outputs, None)
        except (RayError, RayServeException) as error:
            cause = error.cause if isinstance(error, RayTaskError) else None
            if isinstance(cause or error, TaskCancelledError):  # Ray may cancel this call before the one that made it
                raise DisconnectError from None
            if isinstance(cause, RequestError):
                raise cause from None
            if ticket.replica and (cause is None or isinstance(cause, UnavailableError)):
                self._balancer.shun(ticket.replica)
                raise _ReplicaGone(explain(error, "the engine")) from None
            raise UnavailableError(explain(error, "the engine")) from None
        finally:
            ticket.close()
            if not finished:
                outputs.cancel()

    async def _first_of(self, outputs: Any, ticket: Ticket, seconds: float) -> Output | None:
        """A long prompt may take any time, but Serve would also hold a request for as long as there is no replica."""
        first, deadline = asyncio.ensure_future(anext(outputs, None)), time.monotonic() + seconds
        try:
            while not (await asyncio.wait([first], timeout=None if ticket.is_accepted else _POLL_SECONDS))[0]:
                health = None if ticket.is_accepted else await self._fresh_health()
                if health and not ticket.is_accepted and (health.status == "failed" or time.monotonic() > deadline):
                    raise _unavailable(health)
            return first.result()
        finally:
            first.cancel()

    async def _fresh_health(self) -> Health:
        return await asyncio.shield(self._start_survey())

    def _start_survey(self) -> asyncio.Future[Health]:
        """All who ask meanwhile share one, so it is kept out of the context that the first one's disconnect cancels."""
        if self._survey is None or self._survey.done():
            self._survey = asyncio.create_task(self._run_survey(), context=contextvars.Context())
            self._surveyed_at = time.monotonic()
        return self._survey

    async def _run_survey(self) -> Health:
        self._last_health, self._heard_at = await self._ask_health(), time.monotonic()
        return self._last_health

    async def _ask_health(self) -> Health:
        statuses: list[tuple[str, Health, EngineLimits]] = await self._ask_all(
            "status", _ANSWER_SECONDS, router_has=self._router_has
        )
        answers = [(health, limits) for model, health, limits in statuses if model == self._model]
        serving = [(health, limits) for health, limits in answers if health.replicas]
        if not serving:
            loading = [health for health, _ in answers if health.status == "loading"]
            return [*loading, *(health for health, _ in answers)][0] if answers else await self._read_board()
        self._limits = min((limits for _, limits in serving), key=lambda limits: limits.context_length)
        best = min((health for health, _ in serving), key=lambda health: health.status != "ok")
        return replace(best, replicas=len(serving))

    async def _read_board(self) -> Health:
        try:
            return await asyncio.wait_for(asyncio.to_thread(self._board.read), _ANSWER_SECONDS)
        except (RayError, TimeoutError):
            return Health("loading", cause="the head of the Ray cluster does not answer")

    async def _ask_all(self, method: str, seconds: float, **arguments: Any) -> list[Any]:
        """The answers that come in time. Serve's own way to gather them gives none if one replica hangs."""
        calls: list[asyncio.Future[Any]] = []
        try:
            with contextlib.suppress(RayError, RayServeException, TimeoutError):
                async with asyncio.timeout(seconds):
                    results = await self._handle.broadcast(method, **arguments)._fetch_replica_results_async()
                    calls = [asyncio.ensure_future(result.get_async()) for result in results]
                    await asyncio.wait(calls)
            return [call.result() for call in calls if call.done() and not call.cancelled() and not call.exception()]
        finally:
            for call in calls:
                call.cancel()


def _unavailable(health: Health) -> UnavailableError:
    if health.status == "failed":
        return UnavailableError(health.cause)
    state = "no replica takes the request" if health.replicas else "the engine is loading the model"
    return UnavailableError(f"{state}: {health.cause}" if health.cause else state)
