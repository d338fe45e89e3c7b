"""Holds the open requests and hands them their tokens, whatever becomes of the workers. It knows nothing of Ray."""

import asyncio
import itertools
import secrets
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from ktray.errors import KtrayError, RequestError, UnavailableError
from ktray.messages.generation import EngineStats, Output, Request
from ktray.messages.pages import CacheStats, Held
from ktray.messages.step import StepCost, StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan
from ktray.scheduler.checks import check_request
from ktray.scheduler.driver import Driver, Workers
from ktray.scheduler.metrics import Metrics
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.quarantine import Quarantine
from ktray.scheduler.sequence import Sequence

# Passing an output on to its client takes milliseconds of CPU, so after the first a stream sends at most one
# per interval. These are seconds for each running request, with cores to spare and without.
_STREAM_INTERVAL = {False: 0.01, True: 0.1}
_MAX_STREAM_INTERVAL = 0.25


class Engine:
    """Requests wait until `start`, and again from `suspend` to the next `start`. After `fail` it stays failed."""

    def __init__(self, plan: DeploymentPlan, interrupted: Callable[[str], None] | None = None) -> None:
        """`interrupted` is told why the workers cannot go on. It calls `suspend`, or by default `fail`."""
        self._plan, self._interrupted = plan, interrupted or self.fail
        self._pacer = Pacer(plan.model.layers, plan.host_expert_layers, plan.settings.max_stall)
        self._driver: Driver | None = None
        self._quarantine = Quarantine()
        self._listeners: dict[Sequence, asyncio.Event] = {}
        self._numbers = itertools.count()
        self._failure: str | None = None
        self.successes = 0  # requests finished, and failures put down to one request while others got tokens
        self._has_sampled = False  # since the last of those
        self._decode_steps = self._decode_tokens = self._preemptions = 0
        self._decode_cost = StepCost()
        self.metrics = metrics = Metrics(plan.settings.served_name)
        metrics.gauge("num_requests_running", "Requests that have pages.", lambda: self.stats(0).running)
        metrics.gauge("num_requests_waiting", "Requests that wait for them.", lambda: self.stats(0).waiting)
        metrics.gauge(
            "kv_cache_usage_perc",
            "Pages that they hold, from 0 to 1.",
            lambda: 1 - self.stats(0).free_pages / plan.pages,
        )

    def awaited(self) -> list[object]:
        """Something for each task that the stages should be at work on, which stays the same until that is done."""
        return self._driver.awaited() if self._driver else []

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Closing the generator cancels the request. Raises `RequestError` if this one alone cannot go on."""
        self.check()
        check_request(request, self._plan.context_length, self._plan.model.vocab_size)
        if not self._plan.settings.prefix_cache:  # it can still find its own pages after a preemption
            request = replace(request, cache_salt=secrets.token_hex())
        sequence = Sequence(next(self._numbers), request)
        changed = self._listeners[sequence] = asyncio.Event()
        self._quarantine.waiting.append(sequence)
        self._admit()
        sent = len(sequence.tokens)
        pause: asyncio.Task[None] | None = None
        try:
            while True:
                await changed.wait()
                changed.clear()
                if sequence.error:
                    raise RequestError(sequence.error)
                self.check()
                finish_reason = sequence.finish_reason
                if not finish_reason and (sent == len(sequence.tokens) or (pause and not pause.done())):
                    continue
                pause = asyncio.create_task(asyncio.sleep(self._stream_interval()))
                pause.add_done_callback(lambda _: changed.set())
                tokens, sent = tuple(sequence.tokens[sent:]), len(sequence.tokens)
                logprobs, sequence.logprobs = tuple(sequence.logprobs), []
                prompt_logprobs, sequence.prompt_logprobs = tuple(sequence.prompt_logprobs), []
                yield Output(tokens, finish_reason, sequence.cached_tokens, logprobs, prompt_logprobs)
                if finish_reason:
                    return
        finally:
            del self._listeners[sequence]
            self._quarantine.remove(sequence)
            if self._driver:
                self._driver.remove(sequence)
            self._admit()

    def start(self, workers: Workers) -> None:
        """Their manager must know of no request."""
        self._pacer.forgive()
        self._driver = Driver(self._plan, workers, self._pacer, self)
        self._admit()

    def suspend(self, cause: str) -> list[Held]:
        """Gives up what is in flight. Returns the pages that are known to be right, for requests to find again."""
        assert self._driver
        driver, self._driver = self._driver, None
        reached = {sequence: end for sequence, end in driver.stop().items() if sequence in self._listeners}
        if guilty := self._quarantine.accuse(reached):
            guilty.error = f"the model failed each time that it ran this request, also alone: {cause}"
            self.successes, self._has_sampled = self.successes + self._has_sampled, False
            self.changed(guilty)
        self._quarantine.waiting = [sequence for sequence in self._listeners if not sequence.has_ended]
        return [sequence.rewind() for sequence in self._quarantine.waiting]

    def check(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    def fail(self, cause: str) -> None:
        """Ends every request with this cause, unless there was an earlier one."""
        self._failure = self._failure or cause
        if self._driver:
            self._driver.stop()
            self._driver = None
        for changed in self._listeners.values():
            changed.set()

    def stats(self, gpu_bytes: int) -> EngineStats:
        plan, roster, cost = self._plan, self._driver and self._driver.roster, self._decode_cost
        gpu = plan.stages[0].gpu
        return EngineStats(
            decode_steps=self._decode_steps,
            decode_tokens=self._decode_tokens,
            decode_stage_seconds=cost.seconds,
            decode_expert_seconds=cost.expert_seconds,
            decode_exchange_seconds=cost.exchange_seconds,
            decode_expert_layers=self._decode_steps * len(plan.host_expert_layers),
            decode_experts_read=cost.experts_read,
            decode_experts_uploaded=cost.experts_uploaded,
            decode_experts_cached=cost.experts_cached,
            preemptions=self._preemptions,
            running=len(roster.running) if roster else 0,
            waiting=len(self._quarantine.waiting) + (len(roster.waiting) if roster else 0),
            free_pages=roster.free_pages if roster else plan.pages,
            total_pages=plan.pages,
            cache=roster.cache if roster else CacheStats(),
            device=gpu.name if gpu else "cpu",
            gpu_bytes=gpu_bytes,
            experts=plan.model.routing.experts,
            experts_per_token=plan.model.routing.top_k,
        )

    # As the driver's `Listener`.

    def changed(self, sequence: Sequence) -> None:
        if sequence in self._listeners:
            self._listeners[sequence].set()

    def stepped(self, plan: StepPlan, result: StepResult, sampled: list[Sequence]) -> None:
        self.metrics.count_step(result)
        for sequence in sampled:
            self.changed(sequence)
            if not sequence.error:
                self.metrics.count_token(sequence)
                self.successes, self._has_sampled = self.successes + sequence.has_ended, True
        if plan.is_decode:
            self._decode_steps += 1
            self._decode_tokens += len(plan.chunks)
            self._decode_cost += result.cost
        self._admit()

    def preempted(self) -> None:
        self._preemptions += 1
        self.metrics.preemptions.inc()

    def failed(self, error: Exception) -> None:
        self._interrupted(str(error) if isinstance(error, KtrayError) else f"the engine failed: {error!r}")

    def _admit(self) -> None:
        if self._driver and self._quarantine.waiting:
            for sequence in self._quarantine.release():
                self._driver.add(sequence)

    def _stream_interval(self) -> float:
        running = len(self._driver.roster.running) if self._driver else 0
        return min(_MAX_STREAM_INTERVAL, _STREAM_INTERVAL[self._plan.shares_cores] * running)
