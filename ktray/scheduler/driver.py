"""The engine's loop: keeps steps in flight on one set of workers, until something fails."""

import asyncio
import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ktray.messages.copies import Copied, Copy
from ktray.messages.pages import PageGrant, PageOrder
from ktray.messages.step import StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan
from ktray.scheduler.guide_keeper import GuideCalls, GuideKeeper
from ktray.scheduler.micro_batches import MicroBatchAdvisor
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.roster import Roster
from ktray.scheduler.scheduler import Scheduler
from ktray.scheduler.sequence import Sequence

_STALLS_PER_TURN = 4  # for requests that cannot have pages at the same time


@dataclass(frozen=True)
class Workers:
    run_step: Callable[[StepPlan], Awaitable[StepResult]]  # has queued the step on every stage when it returns
    order_pages: Callable[[PageOrder], Awaitable[PageGrant]]
    copy: Callable[[Copy], Awaitable[Copied]]
    guides: GuideCalls


class Listener(Protocol):
    def changed(self, sequence: Sequence) -> None: ...

    def stepped(self, plan: StepPlan, result: StepResult, sampled: list[Sequence]) -> None: ...

    def preempted(self) -> None: ...

    def failed(self, error: Exception) -> None: ...


class Driver:
    def __init__(self, plan: DeploymentPlan, workers: Workers, pacer: Pacer, listener: Listener) -> None:
        self._plan, self._workers, self._listener = plan, workers, listener
        self.roster = Roster(plan.pages, plan.max_sequences, _STALLS_PER_TURN * plan.settings.max_stall)
        self._scheduler = Scheduler(self.roster, plan.max_tokens, pacer)
        self._advisor = MicroBatchAdvisor(plan.model.routing, len(plan.host_expert_layers), plan.distinct_gpus)
        self._guides = GuideKeeper(workers.guides, plan.max_guides, self._guide_opened, listener.failed)
        self._steps: deque[tuple[StepPlan, asyncio.Future[StepResult]]] = deque()
        self._copies: dict[asyncio.Future[Copied], Copy] = {}
        self._wake = asyncio.Event()
        self._loop = asyncio.create_task(self._run())

    def awaited(self) -> list[object]:
        """What the stages should be at work on. The copier has its own patience for the disk."""
        copies = [future for future, copy in self._copies.items() if copy.kind in ("save", "load")]
        return [*(future for _, future in itertools.islice(self._steps, 1)), *copies, *self._guides.opening()]

    def add(self, sequence: Sequence) -> None:
        self.roster.add(sequence)
        if sequence.is_steered:
            self._guides.add(sequence)
        self._wake.set()

    def remove(self, sequence: Sequence) -> None:
        self.roster.remove(sequence)
        self._guides.remove(sequence)
        self._wake.set()

    def stop(self) -> dict[Sequence, int]:
        """Returns those that the workers were busy with, and up to which token."""
        self._loop.cancel()
        for copy in self._copies:
            copy.cancel()
        self._guides.abandon()
        return dict.fromkeys(self._guides.opening(), 0) | self._scheduler.in_flight()

    async def _run(self) -> None:
        grant: asyncio.Future[PageGrant] | None = None
        try:
            while True:
                await self._wake.wait()
                self._wake.clear()
                while self._steps and self._steps[0][1].done():
                    step, result = self._steps.popleft()
                    self._finish(step, result.result())
                if grant and grant.done():
                    self.roster.receive_pages(grant.result())
                    self._copies |= {self._watch(self._workers.copy(copy)): copy for copy in grant.result().copies}
                    grant = None
                for copy in [copy for copy in self._copies if copy.done()]:
                    del self._copies[copy]
                    self.roster.finish_copy(copy.result())
                self._start_steps()
                preemptions = self.roster.preemptions
                if order := self._scheduler.order_pages():
                    grant = self._watch(self._workers.order_pages(order))
                if self.roster.preemptions > preemptions:
                    self._listener.preempted()
        except Exception as error:  # whatever it is, requests must not be left waiting
            self._listener.failed(error)

    def _guide_opened(self, sequence: Sequence) -> None:
        self._wake.set()
        self._listener.changed(sequence)

    def _start_steps(self) -> None:
        while len(self._steps) < self._queue_depth():
            parts = self._plan.settings.micro_batches or self._advisor.parts(len(self.roster.running))
            step = self._scheduler.schedule(parts)
            if step is None:
                return
            self._steps.append((step, self._watch(self._workers.run_step(step))))

    def _queue_depth(self) -> int:
        """A prompt's steps are too slow to gain from being prepared early, and a queued one cannot be cancelled."""
        decoding = all(step.is_decode for step, _ in self._steps)
        return self._plan.steps_in_flight if decoding else len(self._plan.stages) + 1

    def _finish(self, step: StepPlan, result: StepResult) -> None:
        sampled = self._scheduler.finish_step(result)
        for sequence in sampled:
            if sequence.is_steered and sequence.has_ended:  # its client may be slow to read the end
                self._guides.remove(sequence)
        if step.is_decode:
            self._advisor.observe(result.cost)
        self._listener.stepped(step, result, sampled)

    def _watch(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        def wake(future: asyncio.Future[Any]) -> None:
            if not future.cancelled():
                future.exception()  # only the first failure is reported; asyncio would log the rest
            self._wake.set()

        future = asyncio.ensure_future(work)
        future.add_done_callback(wake)
        return future
