"""Opens a guide on the last stage for each steered request, and closes it afterwards.

These are calls beside the steps, so no step carries a grammar or waits for one to compile. A guide lasts through
preemptions, since no position is sampled twice. After a failure it is opened again, with the answer so far.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from ktray.messages.extras import Guidance
from ktray.scheduler.sequence import Sequence

# A call cannot be taken back, so further ones wait here, where a disconnect cancels them. The stage has one thread
# more than this, which is left for the guides that have nothing to compile.
_COMPILING_AT_ONCE = 3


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
        self._compilers = asyncio.Semaphore(_COMPILING_AT_ONCE)
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()  # by what is to be compiled
        self._tasks: dict[Sequence, asyncio.Task[None]] = {}
        self._endings: dict[Sequence, asyncio.Event] = {}  # of those that the stage has been told of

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
        try:
            async with contextlib.AsyncExitStack() as place:
                await self._open(sequence, place)
                self._opened(sequence)
                if sequence.is_ready:
                    await self._endings[sequence].wait()
                    await self._calls.close(sequence.number)
        except Exception as error:
            self._failed(error)
        finally:
            self._endings.pop(sequence, None)

    async def _open(self, sequence: Sequence, place: contextlib.AsyncExitStack) -> None:
        """Guides with the same grammar are opened one after another, so that the stage compiles it for the first only.

        They take their places only then, so that the many choices of one request do not keep other requests waiting.
        """
        steering, unlimited = sequence.request.steering, contextlib.nullcontext()
        compiles = steering.grammar is not None or steering.bad_words
        turn = self._turns.setdefault((steering.grammar, steering.bad_words), asyncio.Lock()) if compiles else unlimited
        async with turn:
            await place.enter_async_context(self._places)
            async with self._compilers if compiles else unlimited:
                self._endings[sequence] = asyncio.Event()
                sequence.error = await self._calls.open(sequence.guidance())
        sequence.is_ready = sequence.error is None
