"""Runs a stage's steps in order, whether their plans come through the channel or by calls on other threads."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import numpy as np

from ktray.errors import UnavailableError
from ktray.exchange.steps import StepChannel
from ktray.messages.step import StepPlan, StepResult
from ktray.stage.stage import Stage

_ENDED = "a stage has stopped"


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
        self._has_ended, self._lock = False, threading.Lock()

    def run(self) -> NoReturn:
        """Ends only by raising, and whoever waits on the channel must learn of it from here."""
        step = 0
        try:
            while True:
                self._run_step(step)
                step += 1
        finally:
            with self._lock:
                self._has_ended, abandoned, self._arrived = True, self._arrived, {}
            for work in abandoned.values():
                if work.caller:
                    work.caller.set_exception(UnavailableError(_ENDED))

    def stop(self) -> None:
        """Makes `run` raise `MailboxFailure` when it next waits for a plan."""
        self._channel.close()

    def call(
        self, plan: StepPlan, residual: np.ndarray | None, sampled: Sequence[StepResult]
    ) -> tuple[StepResult, np.ndarray | None]:
        """Waits for the step's turn and its end. `sampled` has the results of its source steps, or nothing."""
        caller: Future[tuple[StepResult, np.ndarray | None]] = Future()
        work = _Work(plan, residual, dict(zip(plan.source_steps, sampled, strict=False)), caller)
        with self._lock:
            if self._has_ended:
                raise UnavailableError(_ENDED)
            self._arrived[plan.step] = work
        self._channel.send_plan(plan.step, b"")  # which wakes the loop
        return caller.result()

    def _run_step(self, step: int) -> None:
        work = self._receive(step)
        outcome = self._stage.step(work.plan, work.residual, work.sampled, partial(self._plan_if_here, step + 1))
        del self._arrived[step]  # a residual takes up the object store for as long as it is held
        if work.caller:
            work.caller.set_result(outcome)
        else:
            self._channel.send_result(step, outcome[0])

    def _receive(self, step: int) -> _Work:
        if step not in self._arrived and (data := self._channel.receive_plan(step)):
            self._arrived[step] = _Work(StepPlan.decode(data))
        return self._arrived[step]

    def _plan_if_here(self, step: int) -> StepPlan | None:
        return self._receive(step).plan if self._channel.has_plan(step) else None
