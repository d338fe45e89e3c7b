"""The engine's two ways to a stage: mailboxes where they share memory, and Ray calls."""

import asyncio
from collections.abc import Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from ktray.cluster.failures import answer_of
from ktray.cluster.mailboxes import MailboxHolder
from ktray.cluster.member import Member
from ktray.exchange.steps import MAX_PLAN_BYTES, StepChannel, channel_layouts
from ktray.messages.step import StepResult
from ktray.planner.plan import DeploymentPlan


class StageClient(MailboxHolder):
    """A call costs each side CPU time that experts could use, and holds the stage's GIL between its steps."""

    def __init__(self, stage: Member, epoch: int) -> None:
        super().__init__()
        self.stage, self._epoch = stage, epoch
        self._channel: StepChannel | None = None
        self._waiter = ThreadPoolExecutor(1)

    async def connect(self, plan: DeploymentPlan) -> None:
        if plan.settings.shared_memory:
            await answer_of(self.stage.name, asyncio.to_thread(self._offer_channel, plan.steps_in_flight))
        await self.stage.call("accept_channel", self._channel is not None, self._epoch)

    def can_post(self, data: bytes) -> bool:
        return self._channel is not None and len(data) <= MAX_PLAN_BYTES

    def post(self, step: int, data: bytes) -> Awaitable[StepResult]:
        """For a step that neither takes nor gives a Ray object."""
        assert self._channel
        self._channel.send_plan(step, data)
        return asyncio.get_running_loop().run_in_executor(self._waiter, self._channel.receive_result, step)

    def call(self, data: bytes, residual: Any, sampled: Sequence[Any]) -> tuple[ray.ObjectRef[StepResult], Any]:
        """Takes and returns references: to the result, and to the residual stream."""
        return self.stage.actor.step.remote(self._epoch, data, residual, *sampled)

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._waiter.shutdown(wait=False, cancel_futures=True)

    def _offer_channel(self, steps_in_flight: int) -> None:
        mailboxes = []
        for index, layout in enumerate(channel_layouts(steps_in_flight)):
            mailbox, shared = self.offer(self.stage.actor, f"channel {index}", layout)
            if not shared:
                return
            mailboxes.append(mailbox)
        self._channel = StepChannel(mailboxes)
