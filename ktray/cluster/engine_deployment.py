"""The engine as a Serve deployment, and the router's client for it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from dataclasses import asdict
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ktray.cluster.failures import explain
from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineLimits, Output, Request
from ktray.messages.progress import Note
from ktray.planner.work import Work
from ktray.settings import Settings

_HEALTH_SECONDS = 5
_ADMISSION_SECONDS = 30  # long enough that a burst of requests is not taken for an absent engine


class EngineDeployment:
    """The constructor loads the model, so Serve calls the replica running only once it can answer."""

    _replica: Replica | None = None

    async def __init__(self, settings: Settings, report: Reporter) -> None:  # type: ignore[misc]
        self._report = report
        self._reported_failure = False
        with report.starting("the engine"):
            replica = Replica(settings, report)
            await replica.start()
        self._replica, self._engine, self._plan = replica, replica.engine, replica.plan

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        async with contextlib.aclosing(self._engine.generate(request)) as outputs:
            async for output in outputs:
                yield output

    async def limits(self) -> EngineLimits:
        return EngineLimits(self._plan.context_length, self._plan.model.vocab_size)

    async def stats(self) -> dict[str, Any]:
        assert self._replica
        fixed = {"rates": asdict(self._replica.rates), "work": asdict(Work.of(self._plan))}
        return asdict(await self._replica.stats()) | asdict(await self.limits()) | fixed

    async def check_health(self) -> None:
        """Serve calls this too, and replaces a replica that keeps failing it."""
        try:
            self._engine.check()
        except UnavailableError as error:
            if not self._reported_failure:
                self._report(Note(f"{error}; the engine will restart"))
            self._reported_failure = True
            raise

    def __del__(self) -> None:
        if self._replica:
            self._replica.close()


class EngineHandle:
    """An `EngineClient`."""

    def __init__(self, handle: DeploymentHandle[Any]) -> None:
        self._handle: Any = handle
        self._generate = handle.options(method_name="generate", stream=True)

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        outputs: Any = self._generate.remote(request)
        finished = False
        try:
            with _as_unavailable():
                async for output in outputs:
                    finished = output.finish_reason is not None
                    yield output
        finally:
            if not finished:
                outputs.cancel()

    async def limits(self) -> EngineLimits:
        return await _ask(self._handle.limits, _ADMISSION_SECONDS)

    async def check_health(self) -> None:
        await _ask(self._handle.check_health, _HEALTH_SECONDS)

    async def stats(self) -> dict[str, Any]:
        await self.limits()
        return await _ask(self._handle.stats, None)  # a busy GPU may be slow to say what it holds


async def _ask(method: Any, seconds: float | None) -> Any:
    """Serve holds a call for as long as there is no replica."""
    response = method.remote()
    try:
        with _as_unavailable():
            async with asyncio.timeout(seconds):
                return await response
    except TimeoutError:
        response.cancel()
        raise UnavailableError("the engine is loading the model") from None


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except (RayError, RayServeException) as error:
        raise UnavailableError(explain(error, "the engine")) from None
