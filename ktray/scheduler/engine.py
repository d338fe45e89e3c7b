"""The engine loop: keeps steps in flight and hands tokens to their requests. It knows nothing of Ray."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from typing import Any

from ktray.errors import KtrayError, RequestError, UnavailableError
from ktray.messages.copies import Copied, Copy
from ktray.messages.generation import EngineStats, Output, Request
from ktray.messages.pages import PageGrant, PageOrder
from ktray.messages.step import StepCost, StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan
from ktray.scheduler.checks import check_request
from ktray.scheduler.guide_keeper import GuideCalls, GuideKeeper
from ktray.scheduler.micro_batches import MicroBatchAdvisor
from ktray.scheduler.pacer import Pacer
from ktray.scheduler.roster import Roster
from ktray.scheduler.scheduler import Scheduler
from ktray.scheduler.sequence import Sequence

# Passing an output on to its client takes milliseconds of CPU, so after the first a stream sends at most one
# per interval. These are seconds for each running request, with cores to spare and without.
_STREAM_INTERVAL = {False: 0.01, True: 0.1}
_MAX_STREAM_INTERVAL = 0.25
_STALLS_PER_TURN = 4  # for requests that cannot have pages at the same time


class Engine:
    """Create it inside a running event loop. After a failure it stays failed."""

    def __init__(
        self,
        plan: DeploymentPlan,
        run_step: Callable[[StepPlan], Awaitable[StepResult]],
        order_pages: Callable[[PageOrder], Awaitable[PageGrant]],
        copy: Callable[[Copy], Awaitable[Copied]],
        guides: GuideCalls,
    ) -> None:
        """`run_step` must have queued the step on every stage by the time that it returns."""
        self._plan, self._run_step, self._order_pages, self._copy = plan, run_step, order_pages, copy
        pacer = Pacer(plan.model.layers, plan.host_expert_layers, plan.settings.max_stall)
        self._roster = Roster(plan.pages, plan.max_sequences, _STALLS_PER_TURN * plan.settings.max_stall)
        self._scheduler = Scheduler(self._roster, plan.max_tokens, pacer)
        self._advisor = MicroBatchAdvisor(plan.model.routing, len(plan.host_expert_layers), plan.distinct_gpus)
        self._guides = GuideKeeper(guides, plan.max_guides, self._guide_opened, self._fail_with)
        self._steps: deque[tuple[StepPlan, asyncio.Future[StepResult]]] = deque()
        self._copies: set[asyncio.Future[Copied]] = set()
        self._listeners: dict[Sequence, asyncio.Event] = {}
        self._failure: str | None = None
        self._decode_steps = self._decode_tokens = 0
        self._decode_cost = StepCost()
        self._wake = asyncio.Event()
        self._loop = asyncio.create_task(self._run())

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Closing the generator cancels the request. Raises `RequestError` if this one alone cannot go on."""
        self.check()
        check_request(request, self._plan.context_length, self._plan.model.vocab_size)
        if not self._plan.settings.prefix_cache:  # it can still find its own pages after a preemption
            request = replace(request, cache_salt=secrets.token_hex())
        sequence = self._scheduler.add(request)
        changed = self._listeners[sequence] = asyncio.Event()
        if sequence.is_steered:
            self._guides.add(sequence)
        self._wake.set()
        sent = len(request.prompt)
        pause: asyncio.Task[None] | None = None
        try:
            while True:
                await changed.wait()
                changed.clear()
                self.check()
                if sequence.error:
                    raise RequestError(sequence.error)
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
            self._roster.remove(sequence)
            self._guides.remove(sequence)
            self._wake.set()

    def check(self) -> None:
        if self._failure:
            raise UnavailableError(self._failure)

    def fail(self, cause: str) -> None:
        """Ends every request with this cause, unless there was an earlier one."""
        self._failure = self._failure or cause
        self._loop.cancel()
        self._guides.abandon()
        for copy in self._copies:
            copy.cancel()
        for changed in self._listeners.values():
            changed.set()

    def stats(self, gpu_bytes: int) -> EngineStats:
        plan, roster, cost = self._plan, self._roster, self._decode_cost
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
            preemptions=roster.preemptions,
            running=len(roster.running),
            waiting=len(roster.waiting),
            free_pages=roster.free_pages,
            total_pages=plan.pages,
            cache=roster.cache,
            device=gpu.name if gpu else "cpu",
            gpu_bytes=gpu_bytes,
            experts=plan.model.routing.experts,
            experts_per_token=plan.model.routing.top_k,
        )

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
                    self._roster.receive_pages(grant.result())
                    self._copies |= {self._watch(self._copy(copy)) for copy in grant.result().copies}
                    grant = None
                for copy in [copy for copy in self._copies if copy.done()]:
                    self._copies.remove(copy)
                    self._roster.finish_copy(copy.result())
                self._start_steps()
                if order := self._scheduler.order_pages():
                    grant = self._watch(self._order_pages(order))
        except Exception as error:  # whatever it is, requests must hear of it instead of waiting
            self._fail_with(error)

    def _fail_with(self, error: Exception) -> None:
        self.fail(str(error) if isinstance(error, KtrayError) else f"the engine failed: {error!r}")

    def _guide_opened(self, sequence: Sequence) -> None:
        self._wake.set()
        if sequence in self._listeners:
            self._listeners[sequence].set()

    def _start_steps(self) -> None:
        while len(self._steps) < self._queue_depth():
            parts = self._plan.settings.micro_batches or self._advisor.parts(len(self._roster.running))
            step = self._scheduler.schedule(parts)
            if step is None:
                return
            self._steps.append((step, self._watch(self._run_step(step))))

    def _queue_depth(self) -> int:
        """A prompt's steps are too slow to gain from being prepared early, and a queued one cannot be cancelled."""
        decoding = all(step.is_decode for step, _ in self._steps)
        return self._plan.steps_in_flight if decoding else len(self._plan.stages) + 1

    def _finish(self, step: StepPlan, result: StepResult) -> None:
        for sequence in self._scheduler.finish_step(result):
            if sequence in self._listeners:
                self._listeners[sequence].set()
            if sequence.is_steered and sequence.has_ended:  # its client may be slow to read the end
                self._guides.remove(sequence)
        if step.is_decode:
            self._decode_steps += 1
            self._decode_tokens += len(step.chunks)
            self._decode_cost += result.cost
            self._advisor.observe(result.cost)

    def _watch(self, work: Awaitable[Any]) -> asyncio.Future[Any]:
        def wake(future: asyncio.Future[Any]) -> None:
            if not future.cancelled():
                future.exception()  # only the first failure is reported; asyncio would log the rest
            self._wake.set()

        future = asyncio.ensure_future(work)
        future.add_done_callback(wake)
        return future

    def _stream_interval(self) -> float:
        each = _STREAM_INTERVAL[self._plan.shares_cores]
        return min(_MAX_STREAM_INTERVAL, each * len(self._roster.running))
