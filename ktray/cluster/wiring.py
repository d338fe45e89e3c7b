"""The engine's ways to its actors, from one failure to the next."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from functools import partial

import ray

from ktray.cluster.failures import answer_of
from ktray.cluster.member import Member, all_of
from ktray.cluster.prefix_cache import copier_for
from ktray.cluster.reporter import Reporter
from ktray.cluster.stage_client import StageClient
from ktray.cluster.weight_guard import WeightGuard
from ktray.exchange.steps import result_fits
from ktray.messages.copies import Copied, Copy
from ktray.messages.step import StepCost, StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan
from ktray.scheduler.driver import Workers
from ktray.scheduler.guide_keeper import GuideCalls


class Wiring:
    """Stages refuse the calls of an earlier `epoch`, which may still be on their way."""

    def __init__(self, plan: DeploymentPlan, stages: Sequence[Member], epoch: int) -> None:
        self._plan, self._stages, self.epoch = plan, stages, epoch
        self._results: dict[int, ray.ObjectRef[StepResult]] = {}  # the last stage's, if it has no link
        self.linked: list[bool] = []  # whether each stage has a link to the next
        self.clients = [StageClient(stage, epoch) for stage in stages]

    async def connect(self) -> None:
        # One pair at a time, because the sender calls the receiver. The last link leads back to the first stage.
        for sender, receiver in zip(self._stages, [*self._stages[1:], self._stages[0]], strict=True):
            is_near = sender.host == receiver.host
            self.linked.append(is_near and await sender.call("link_to", None if sender is receiver else receiver.actor))
        await all_of(*(client.connect(self._plan) for client in self.clients))

    def workers(self, manager: Member, disk: Member | None, weights: WeightGuard, report: Reporter) -> Workers:
        last = self._stages[-1]
        guides = GuideCalls(partial(last.call, "open_guide", self.epoch), partial(last.call, "close_guide", self.epoch))
        copier = copier_for(self._plan, self._stages, self.epoch, disk and disk.actor, report)

        async def copy(order: Copy) -> Copied:
            if order.kind == "write":  # pages on disk outlive the replica, so they must not come from changed weights
                await weights.confirm()
            return await copier(order)

        return Workers(self._run_step, partial(manager.vital, "fill"), copy, guides)

    def close(self) -> None:
        for client in self.clients:
            client.close()

    def _run_step(self, plan: StepPlan) -> Awaitable[StepResult]:
        """Every stage gets the plan at once. One that needs the previous stage's object is held back by Ray."""
        data, residual = plan.encode(), None
        results: list[Awaitable[StepResult]] = []
        sampled = [] if self.linked[-1] else [self._results[step] for step in plan.source_steps]
        for client, stage, linked in zip(self.clients, self._plan.stages, self.linked, strict=True):
            if client is self.clients[-1]:
                gives_object = not (linked and result_fits(plan))
            else:
                gives_object = plan.hands_over_at(stage.layers.stop) and not (linked and plan.is_decode)
            if residual or sampled or gives_object or not client.can_post(data):
                result, output = client.call(data, residual, sampled)
                results.append(answer_of(client.stage.name, result))
            else:
                results.append(client.post(plan.step, data))
            residual, sampled = output if gives_object else None, []
        if not self.linked[-1]:
            self._results[plan.step] = result
            self._results.pop(plan.step - self._plan.steps_in_flight, None)
        return results[0] if len(results) == 1 else _combine(results)


async def _combine(calls: list[Awaitable[StepResult]]) -> StepResult:
    results = await asyncio.gather(*calls)
    cost = sum((result.cost for result in results), StepCost())
    return replace(results[-1], cost=cost, stage_seconds=tuple(result.cost.seconds for result in results))
