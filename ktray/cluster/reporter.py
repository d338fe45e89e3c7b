"""Carries events from the deployments to `ktray serve`, since a constructor that is still running cannot answer."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import ray

from ktray.cluster.failures import explain
from ktray.messages.progress import Event, Progress, StartFailure

logger = logging.getLogger("ray.serve")


@ray.remote(num_cpus=0)
class EventQueue:
    def __init__(self) -> None:
        self._events: asyncio.Queue[Event] = asyncio.Queue()

    async def put(self, event: Event) -> None:
        self._events.put_nowait(event)

    async def get(self) -> Event:
        return await self._events.get()


@dataclass(frozen=True)
class Reporter:
    """Without a queue, as under `serve deploy`, only Serve's log hears of events."""

    queue: Any = None

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Progress):
            logger.info("%r", event)
        if self.queue:
            self.queue.put.remote(event)

    @contextlib.contextmanager
    def starting(self, who: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self(StartFailure(explain(error, who)))
            raise
