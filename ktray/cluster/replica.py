"""One copy of a model on Ray: runs the engine over its actors, and keeps it running when they fail."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Coroutine
from typing import Any, TypeVar

from ktray.cluster.board import note_free_gpu_bytes
from ktray.cluster.crew import Crew
from ktray.cluster.failures import MustReload
from ktray.cluster.member import TICK_SECONDS, all_of, finishes
from ktray.cluster.placement import place
from ktray.cluster.reporter import Reporter
from ktray.errors import KtrayError, ModelError, UnavailableError
from ktray.messages.generation import EngineStats, Health, Output, Request
from ktray.messages.pages import Held
from ktray.messages.progress import Failure, Note, Waiting
from ktray.scheduler.engine import Engine
from ktray.settings import Settings

T = TypeVar("T")

_FORGIVING_SECONDS = 600  # without a failure, after which earlier ones no longer count
_RECOVERY_PATIENCE = 3  # times the hang timeout, after which a replica that is recovering no longer counts as ready
_ENGINE_PATIENCE = 2  # times an actor's, since losing the engine costs a whole load


class Replica:
    def __init__(self, settings: Settings, report: Reporter, replicas: int = 1, actor: Any = None) -> None:
        """It shares the cluster with so many `replicas`, itself included. `actor` is the one that it runs in."""
        self._settings, self._report, self._replicas, self._actor = settings, report, replicas, actor
        self.health = Health("loading")
        self.restarts = 0
        self._interrupted = asyncio.Event()
        self._held: list[Held] = []
        self._step_seconds = 0.0  # that the slowest work in flight has taken
        self._tries = self._successes = 0
        self._interrupted_at = self._recovered_at = 0.0
        self._guard: object = None
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._report.clear()
        self._placement = await place(self._settings, self._replicas, self._report)
        self.plan = plan = self._placement.plan
        self._report.clear()
        for gpu in filter(None, {stage.gpu for stage in plan.stages}):
            note_free_gpu_bytes(gpu.uuid, gpu.free_bytes)
        self.engine = Engine(plan, self._interrupt)
        self.crew = Crew(self._placement, self.engine.metrics, self._report, self._interrupt)
        try:
            await self.crew.weights.start(self._report.board)
            for text in (plan.summary(), *plan.notes):
                self._report(Note(text))
            await self._unless_reload_needed(self._resume())
        except BaseException:
            self.close()
            if change := self.crew.weights.change:
                raise ModelError(f"{change} during the load; load the model once nothing writes to it") from None
            raise
        self._supervisor = asyncio.create_task(self._supervise())

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """As the engine's, but each output waits until the weights are known not to have changed before it."""
        weights, has_begun = self.crew.weights, bool(request.answered)
        try:
            async with contextlib.aclosing(self.engine.generate(request)) as outputs:
                async for output in outputs:
                    await weights.confirm()
                    has_begun = True
                    yield output
        except KtrayError:
            if not weights.change:
                raise
            # After an `UnavailableError` the router would go on with another replica, and perhaps with other weights.
            raise (ModelError if has_begun else UnavailableError)(
                f"{weights.change}, so this answer cannot go on; /health says when the model is ready again"
            ) from None

    def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        self.crew.close()

    def reported_health(self) -> Health:
        """During a long recovery requests still wait, but probes must learn that none is being answered."""
        seconds = time.monotonic() - self._interrupted_at
        if self.health.status == "recovering" and seconds > _RECOVERY_PATIENCE * self._settings.hang_timeout:
            return Health("loading", 1, f"it has been recovering for {seconds:.0f} s: {self.health.cause}")
        return self.health

    async def stats(self) -> EngineStats:
        self.engine.check()
        gpu_bytes = 0
        if self.health.status == "ok":
            one_per_gpu = {plan.gpu: stage for plan, stage in zip(self.plan.stages, self.crew.stages, strict=True)}
            with contextlib.suppress(UnavailableError):
                gpu_bytes = sum(await all_of(*(stage.call("gpu_bytes") for gpu, stage in one_per_gpu.items() if gpu)))
        return self.engine.stats(gpu_bytes)

    def _interrupt(self, cause: str) -> None:
        """While it is not running, the call that meets a failure reports it."""
        if self.health.status == "ok":
            self.health, self._interrupted_at = Health("recovering", 1, cause), time.monotonic()
            self._held = self.engine.suspend(cause)
            self._interrupted.set()

    async def _resume(self) -> None:
        workers = await self.crew.assemble(self._held)
        agent = self.crew.agents[0]
        if self._actor and self._guard is not agent:
            agent.actor.guard.remote(self._actor, _ENGINE_PATIENCE * self._settings.hang_timeout)
        self._guard, self._held, self.health = agent, [], Health("ok", 1)
        self._interrupted.clear()
        self._report.clear()
        self.engine.start(workers)

    async def _supervise(self) -> None:
        try:
            while True:
                await self._time_steps()
                await self._unless_reload_needed(self._recover())
        except MustReload as error:
            self._end(Health("loading", 0, f"{error}, so the model is being loaded again"))
        except Exception as error:
            self._end(Health("failed", 0, str(error) if isinstance(error, KtrayError) else repr(error)))

    async def _time_steps(self) -> None:
        """Until something fails. An actor that answers may still have a thread or a GPU that hangs."""
        interrupted = asyncio.ensure_future(self._interrupted.wait())
        ages: dict[object, float] = {}
        while not await finishes(interrupted, TICK_SECONDS):
            await self.crew.weights.check()
            ages = {work: ages.get(work, -TICK_SECONDS) + TICK_SECONDS for work in self.engine.awaited()}
            self._step_seconds = max(ages.values(), default=0)
            if self._step_seconds >= self._settings.step_timeout:
                self._interrupt(
                    f"a stage has been at one task for over {self._settings.step_timeout:g} s (--step-timeout)"
                )

    async def _recover(self) -> None:
        settings, start, cause = self._settings, time.monotonic(), self.health.cause
        await self.crew.weights.check()  # an actor that reads a truncated file dies of SIGBUS
        if self.engine.successes != self._successes or start > self._recovered_at + _FORGIVING_SECONDS:
            self._tries, self._successes = 0, self.engine.successes
        while self._tries < settings.max_restarts:
            self._tries += 1
            self.restarts += 1
            try:
                faults = await self.crew.rest(settings.hang_timeout + settings.step_timeout - self._step_seconds)
                self._report(Note(f"Recovering: {'; '.join(faults) or cause}"))
                await self._resume()
            except UnavailableError as error:
                cause = str(error)
                self.health = Health("recovering", 1, cause)
                await asyncio.sleep(TICK_SECONDS)
            else:
                self._recovered_at = time.monotonic()
                self.engine.metrics.recovery.observe(seconds := self._recovered_at - start)
                self._report(Note(f"Recovered in {seconds:.1f} s"))
                return
        raise UnavailableError(f"{cause}; the replica has given up after {self._tries} restarts (--max-restarts)")

    async def _unless_reload_needed(self, work: Coroutine[Any, Any, T]) -> T:
        """Ray would wait for ever to start an actor on a node that is gone, and changed weights spoil a load."""
        task = asyncio.create_task(work)
        try:
            while True:
                is_done = await finishes(task, TICK_SECONDS)
                if is_done and not task.exception():
                    return task.result()
                if (node := await asyncio.to_thread(self._placement.lost_node)) is not None:
                    raise MustReload(f"the node {node} was lost")
                await self.crew.weights.check()
                if is_done:
                    return task.result()
        finally:
            task.cancel()

    def _end(self, health: Health) -> None:
        """Its resources go back at once, for the replica that Serve starts when it finds this one unhealthy."""
        assert health.cause
        self.health = health
        self._report((Failure if health.status == "failed" else Waiting)(health.cause))
        self.engine.fail(health.cause)
        self.crew.close()
