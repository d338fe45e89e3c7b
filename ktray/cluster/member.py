"""One actor of a replica, as the engine's process sees it."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from ktray.cluster.failures import explain
from ktray.errors import UnavailableError

T = TypeVar("T")

WATCH_THREAD = "watch"  # a concurrency group, so that a busy actor still answers
TICK_SECONDS = 1.0
_LOADING_PATIENCE = 30  # times the usual; an import or a compiler may hold the GIL for long


@dataclass(frozen=True)
class ProcessId:
    pid: int
    started: float  # since a pid is used again


class Watched:
    """What every actor of a replica answers."""

    def process(self) -> ProcessId:
        return ProcessId(os.getpid(), psutil.Process().create_time())


class Member:
    def __init__(self, name: str, kind: type, host: int, *arguments: Any, **options: Any) -> None:
        """Errors call it by `name`."""
        self.name, self.kind, self.host = name, kind, host
        options |= {"num_cpus": 0, "enable_task_events": False}
        self.actor: Any = ray.remote(**options)(kind).remote(*arguments)
        self.process: ProcessId | None = None
        self.is_loaded = False
        self.fault: str | None = None  # why it must be replaced

    async def call(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self.actor, method).remote(*arguments)
        except RayError as error:
            cause = explain(error, self.name)
            if isinstance(error, RayActorError) and not isinstance(error, RayTaskError):
                cause = self.fault = self.fault or cause
            raise UnavailableError(cause) from error

    async def vital(self, method: str, *arguments: Any) -> Any:
        """A call that only a broken actor fails."""
        try:
            return await self.call(method, *arguments)
        except UnavailableError as error:
            self.fault = self.fault or str(error)
            raise

    async def watch(self, patience: float, heard: Callable[[Any], None]) -> None:
        """Returns once it has a `fault`. Ray never notices an actor that hangs."""
        with contextlib.suppress(UnavailableError):
            while not self.fault:
                seconds = patience * (1 if self.is_loaded else _LOADING_PATIENCE)
                answer = asyncio.ensure_future(self.vital("ping"))
                if await finishes(answer, seconds):
                    heard(answer.result())
                    await asyncio.sleep(TICK_SECONDS)
                else:
                    answer.cancel()
                    self.fault = self.fault or f"{self.name} did not answer for {seconds:g} s"


async def finishes(work: asyncio.Future[Any], seconds: float) -> bool:
    """Time is counted in ticks, so that nobody is blamed for a while in which this process did not run either."""
    while not work.done() and seconds > 0:
        await asyncio.wait([work], timeout=min(seconds, TICK_SECONDS))
        seconds -= TICK_SECONDS
    return work.done()


async def all_of(*calls: Awaitable[T]) -> list[T]:
    """Raises the first error only once every call has ended, so that none of them is still at work."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes  # type: ignore[return-value]
