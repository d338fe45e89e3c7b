"""One copy of a model on Ray: starts its actors, connects them, and runs the engine over them."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import remove_placement_group

from ktray.cluster.actors import DEVICE_THREAD, GUIDE_THREADS, PAGE_THREAD, ShardActor, StageActor
from ktray.cluster.failures import answer_of
from ktray.cluster.placement import inside, plan_for, reserve
from ktray.cluster.prefix_cache import DISK, DISK_OPTIONS, DiskActor, KVCacheManager, copier_for, weight_files
from ktray.cluster.reporter import Reporter
from ktray.cluster.stage_client import StageClient
from ktray.errors import UnavailableError
from ktray.exchange.steps import result_fits
from ktray.messages.generation import EngineStats
from ktray.messages.pages import PageGrant, PageOrder
from ktray.messages.progress import Note, Progress
from ktray.messages.rates import slowest, together
from ktray.messages.step import StepCost, StepPlan, StepResult
from ktray.scheduler.engine import Engine
from ktray.scheduler.guide_keeper import GuideCalls
from ktray.settings import Settings
from ktray.weights.locate import is_hub_id

_WATCH_SECONDS = 2
_COMPILERS = 4  # so that small grammars can pass a large one


class Replica:
    def __init__(self, settings: Settings, report: Reporter) -> None:
        self._settings, self._report = settings, report
        self._group = reserve(settings)
        self.actors: dict[str, Any] = {}  # by the name that errors use
        self._names: dict[Any, str] = {}
        self._results: dict[int, ray.ObjectRef[StepResult]] = {}  # the last stage's, if it has no link
        self._linked: list[bool] = []  # whether each stage has a link to the next
        self._clients: list[StageClient] = []
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        try:
            await self._start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Removing the group ends every actor in it."""
        for watcher in self._watchers:
            watcher.cancel()
        for client in self._clients:
            client.close()
        remove_placement_group(self._group)

    async def stats(self) -> EngineStats:
        self.engine.check()
        one_per_gpu = {plan.gpu: stage for plan, stage in zip(self.plan.stages, self._stages, strict=True) if plan.gpu}
        return self.engine.stats(sum(await self._call_all([*one_per_gpu.values()], "gpu_bytes")))

    async def _start(self) -> None:
        if is_hub_id(self._settings.model):
            self._report(Note(f"Downloading {self._settings.model}, unless the node has it"))
        self.plan = plan = await plan_for(self._settings, self._group)
        for text in (plan.summary(), *plan.notes):
            self._report(Note(text))
        self._manager = self._spawn("the KV-cache manager", KVCacheManager, plan)
        disk = None
        if plan.has_disk_tier:
            weights = await weight_files(plan, self._group)
            disk = self._spawn(DISK, DiskActor, plan, weights, self._report, **DISK_OPTIONS)
        # A thread for each step that may come as a call, and one for other calls.
        groups = {DEVICE_THREAD: 1, PAGE_THREAD: 1, GUIDE_THREADS: _COMPILERS}
        threads = {"max_concurrency": plan.steps_in_flight + 1, "concurrency_groups": groups}
        self._stages = [self._spawn(f"stage {i}", StageActor, plan, i, **threads) for i in range(len(plan.stages))]
        self._shards = [
            self._spawn(f"expert shard {i}", ShardActor, plan, i, max_concurrency=2) for i in range(len(plan.shards))
        ]
        await self._call_all(self._shards, "open")
        await self._call_all(self._stages, "connect_shards", self._shards)
        await asyncio.gather(self._call_all(self._stages, "load", self._report), self._load_experts())
        measured = [together(await self._call_all(self._shards, "measure"))]
        slices = await self._call_all(self._shards, "serve")
        for stage in self._stages:  # one at a time, because each measures the shards
            measured += await self._call_all([stage], "attach_experts", slices, self._report)
        self.rates = slowest(measured)
        # One pair at a time, because the sender calls the receiver. The last link leads back to the first stage.
        for sender, receiver in zip(self._stages, self._stages[1:] + self._stages[:1], strict=True):
            self._linked += await self._call_all([sender], "link_to", None if sender is receiver else receiver)
        self._clients = [StageClient(self._names[stage], stage) for stage in self._stages]
        await asyncio.gather(*(client.connect(plan) for client in self._clients))
        await self._call_all([*self.actors.values()], "__ray_ready__")
        copier = copier_for(plan, {self._names[stage]: stage for stage in self._stages}, disk, self._report)
        guides = GuideCalls(partial(self._call_last_stage, "open_guide"), partial(self._call_last_stage, "close_guide"))
        self.engine = Engine(plan, self._run_step, self._order_pages, copier, guides)
        self._watchers = [
            asyncio.create_task(self._watch(actor)) for actor in self.actors.values() if actor is not disk
        ]
        self._watchers += [asyncio.create_task(self._run_stage(stage)) for stage in self._stages]

    def _spawn(self, name: str, kind: type, *arguments: Any, **options: Any) -> Any:
        options = inside(self._group) | {"enable_task_events": False} | options
        actor: Any = ray.remote(**options)(kind).remote(*arguments)
        self.actors[name], self._names[actor] = actor, name
        return actor

    async def _load_experts(self) -> None:
        """In step, so that the shards share one read of each part of a layer."""
        layers, step = self.plan.host_expert_layers, self.plan.experts_per_read
        for done, layer in enumerate(layers, 1):
            for first in range(0, self.plan.model.routing.experts, step):
                await self._call_all(self._shards, "add_experts", layer, slice(first, first + step))
                await self._call_all(self._shards, "drop_file_pages", layer, slice(first, first + step))
            await self._call_all(self._shards, "finish_layer", layer)
            self._report(Progress("Loading experts", done / len(layers)))

    async def _call_all(self, actors: list[Any], method: str, *arguments: Any) -> list[Any]:
        return await asyncio.gather(*(answer_of(self._names[a], getattr(a, method).remote(*arguments)) for a in actors))

    async def _call_last_stage(self, method: str, *arguments: Any) -> Any:
        return (await self._call_all(self._stages[-1:], method, *arguments))[0]

    def _run_step(self, plan: StepPlan) -> Awaitable[StepResult]:
        """Every stage gets the plan at once. One that needs the previous stage's object is held back by Ray."""
        data, residual = plan.encode(), None
        results: list[Awaitable[StepResult]] = []
        sampled = [] if self._linked[-1] else [self._results[step] for step in plan.source_steps]
        for client, stage, linked in zip(self._clients, self.plan.stages, self._linked, strict=True):
            if client is self._clients[-1]:
                gives_object = not (linked and result_fits(plan))
            else:
                gives_object = plan.hands_over_at(stage.layers.stop) and not (linked and plan.is_decode)
            if residual or sampled or gives_object or not client.can_post(data):
                result, output = client.call(data, residual, sampled)
                results.append(answer_of(client.name, result))
            else:
                results.append(client.post(plan.step, data))
            residual, sampled = output if gives_object else None, []
        if not self._linked[-1]:
            self._results[plan.step] = result
            self._results.pop(plan.step - self.plan.steps_in_flight, None)
        return results[0] if len(results) == 1 else _combine(results)

    def _order_pages(self, order: PageOrder) -> Awaitable[PageGrant]:
        return answer_of(self._names[self._manager], self._manager.fill.remote(order))

    async def _run_stage(self, stage: Any) -> None:
        try:
            await self._call_all([stage], "run")
        except UnavailableError as error:
            self.engine.fail(str(error))

    async def _watch(self, actor: Any) -> None:
        """Finds a death even while no request is running."""
        try:
            while True:
                await asyncio.sleep(_WATCH_SECONDS)
                await self._call_all([actor], "__ray_ready__")
        except UnavailableError as error:
            self.engine.fail(str(error))


async def _combine(calls: list[Awaitable[StepResult]]) -> StepResult:
    results = await asyncio.gather(*calls)
    return replace(results[-1], cost=sum((result.cost for result in results), StepCost()))
