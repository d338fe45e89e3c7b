"""Runs a stage's steps in order, whether their plans come through the channel or by calls on other threads."""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ktray.exchange.steps import StepChannel
from ktray.messages.step import StepPlan, StepResult
from ktray.stage.stage import Stage


@dataclass(frozen=True)
class _Work:
    plan: StepPlan
    residual: np.ndarray | None = None
    sampled: Mapping[int, StepResult] = field(default_factory=dict)
    caller: Future[tuple[StepResult, np.ndarray | None]] | None = None


class StepLoop:
    def __init__(self, stage: Stage, channel: StepChannel) -> None:
        self._stage, self._channel = stage, channel
        self._arrived: dict[int, _Work] = {}

    def run(self) -> None:
        """Ends only by raising, and whoever waits for a step must learn of it from here."""
        for step in itertools.count():
            work = self._receive(step)
            outcome = self._stage.step(work.plan, work.residual, work.sampled, partial(self._plan_if_here, step + 1))
            if work.caller:
                work.caller.set_result(outcome)
            else:
                self._channel.send_result(step, outcome[0])
            del self._arrived[step], work, outcome  # a residual takes up the object store for as long as it is held

    def call(
        self, plan: StepPlan, residual: np.ndarray | None, sampled: Sequence[StepResult]
    ) -> tuple[StepResult, np.ndarray | None]:
        """Waits for the step's turn and its end. `sampled` has the results of its source steps, or nothing."""
        caller: Future[tuple[StepResult, np.ndarray | None]] = Future()
        self._arrived[plan.step] = _Work(plan, residual, dict(zip(plan.source_steps, sampled, strict=False)), caller)
        self._channel.send_plan(plan.step, b"")  # which wakes the loop
        return caller.result()

    def _receive(self, step: int) -> _Work:
        if step not in self._arrived and (data := self._channel.receive_plan(step)):
            self._arrived[step] = _Work(StepPlan.decode(data))
        return self._arrived[step]

    def _plan_if_here(self, step: int) -> StepPlan | None:
        return self._receive(step).plan if self._channel.has_plan(step) else None
