"""Opens a guide on the last stage for each steered request, and closes it afterwards.

These are calls beside the steps, so no step carries a grammar or waits for one to compile. A guide lasts through
preemptions, since no position is sampled twice. After a failure it is opened again, with the answer so far.
"""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ktray.messages.extras import Guidance
from ktray.scheduler.sequence import Sequence


@dataclass(frozen=True)
class GuideCalls:
    open: Callable[[Guidance], Awaitable[str | None]]  # gives the reason for a refusal
    close: Callable[[int], Awaitable[None]]


class GuideKeeper:
    def __init__(
        self, calls: GuideCalls, places: int, opened: Callable[[Sequence], None], failed: Callable[[Exception], None]
    ) -> None:
        """`opened` is called when a sequence is ready, or has an error. At most `places` guides are open at once."""
        self._calls, self._opened, self._failed = calls, opened, failed
        self._places = asyncio.Semaphore(places)
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._endings: dict[Sequence, asyncio.Event] = {}  # of those that have a place

    def add(self, sequence: Sequence) -> None:
        """Its task must not have the request's context, since a disconnect cancels every call made in that."""
        task = self._tasks[sequence] = asyncio.create_task(self._keep(sequence), context=contextvars.Context())
        task.add_done_callback(lambda _: self._tasks.pop(sequence))

    def remove(self, sequence: Sequence) -> None:
        """Harmless if it has no guide. One that is being opened is closed after that."""
        if sequence in self._endings:
            self._endings[sequence].set()
        elif sequence in self._tasks:
            self._tasks[sequence].cancel()

    def abandon(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def opening(self) -> list[Sequence]:
        return [sequence for sequence in self._endings if not sequence.is_ready]

    async def _keep(self, sequence: Sequence) -> None:
        async with self._places:
            ending = self._endings[sequence] = asyncio.Event()
            try:
                sequence.error = await self._calls.open(sequence.guidance())
                sequence.is_ready = sequence.error is None
                self._opened(sequence)
                if sequence.is_ready:
                    await ending.wait()
                    await self._calls.close(sequence.number)
            except Exception as error:
                self._failed(error)
            finally:
                del self._endings[sequence]
