"""The engine as a Serve deployment, and the router's client for it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import asdict
from typing import Any

from ray.exceptions import RayError, RayTaskError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ktray.cluster.failures import explain
from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import EngineLimits, Output, Request
from ktray.messages.progress import Note
from ktray.planner.outline import outline
from ktray.planner.work import Work
from ktray.settings import Settings

_HEALTH_SECONDS = 5
_ADMISSION_SECONDS = 30  # long enough that a burst of requests is not taken for an absent engine
_LIMITS_SECONDS = 60  # a restarted engine plans afresh, and no request may have noticed the restart
_DOUBT_SECONDS = 2  # without a first token, before asking whether there is an engine at all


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
        fixed = {
            "rates": asdict(self._replica.rates),
            "work": asdict(Work.of(self._plan)),
            "deployment": outline(self._plan),
        }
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
        self._limits: EngineLimits | None = None
        self._limits_expire = 0.0

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        outputs: Any = self._generate.remote(request)
        finished = False
        try:
            with self._as_unavailable():
                output = await self._first_of(outputs)
                while output is not None:
                    finished = output.finish_reason is not None
                    yield output
                    output = await anext(outputs, None)
        finally:
            if not finished:
                outputs.cancel()

    async def limits(self) -> EngineLimits:
        """Remembered until a call fails, since asking would add milliseconds to every first token."""
        if self._limits is None or time.monotonic() > self._limits_expire:
            return await self._ask_limits()
        return self._limits

    async def check_health(self) -> None:
        await self._ask(self._handle.check_health, _HEALTH_SECONDS)

    async def stats(self) -> dict[str, Any]:
        await self._ask_limits()
        return await self._ask(self._handle.stats, None)  # a busy GPU may be slow to say what it holds

    async def _first_of(self, outputs: Any) -> Output | None:
        """A long prompt may take minutes, but a request must not wait as long for an engine that is loading."""
        first = asyncio.ensure_future(anext(outputs, None))
        doubt = asyncio.ensure_future(self._doubt())
        try:
            await asyncio.wait([first, doubt], return_when=asyncio.FIRST_COMPLETED)
            if doubt.done() and (error := doubt.exception()) and not first.done():
                raise error
            return await first
        finally:
            first.cancel()
            doubt.cancel()

    async def _doubt(self) -> None:
        await asyncio.sleep(_DOUBT_SECONDS)
        await self._ask_limits()

    async def _ask_limits(self) -> EngineLimits:
        self._limits = limits = await self._ask(self._handle.limits, _ADMISSION_SECONDS)
        self._limits_expire = time.monotonic() + _LIMITS_SECONDS
        return limits

    async def _ask(self, method: Any, seconds: float | None) -> Any:
        """Serve holds a call for as long as there is no replica."""
        response = method.remote()
        try:
            with self._as_unavailable():
                async with asyncio.timeout(seconds):
                    return await response
        except TimeoutError:
            response.cancel()
            self._limits = None
            raise UnavailableError("the engine is loading the model") from None

    @contextlib.contextmanager
    def _as_unavailable(self) -> Iterator[None]:
        try:
            yield
        except (RayError, RayServeException) as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, RequestError):
                raise error.cause from None
            self._limits = None
            raise UnavailableError(explain(error, "the engine")) from None
