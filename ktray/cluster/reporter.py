"""Carries events from the deployments to `ktray serve` and to the routers, since a constructor cannot answer."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ray

from ktray.cluster.board import Board
from ktray.cluster.failures import explain
from ktray.messages.progress import Event, Failure, Note, Progress, Waiting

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
    board: Board | None = None
    label: str = ""  # which says whose an event is, among several models or replicas

    def __call__(self, event: Event) -> None:
        if self.board:
            self.board.post(event)
        match event:
            case Progress(task):
                event = replace(event, task=self.label + task)
            case Note(text):
                event = Note(self.label + text)
                logger.info("%s", event.text)
            case Waiting(cause) | Failure(cause):
                event = type(event)(self.label + cause)
                logger.warning("%s", event.cause)
        if self.queue:
            self.queue.put.remote(event)

    def clear(self) -> None:
        """What the routers were told is over."""
        if self.board:
            self.board.clear()

    @contextlib.contextmanager
    def starting(self, who: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self(Failure(explain(error, who)))
            raise
