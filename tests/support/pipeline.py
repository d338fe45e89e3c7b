"""The real stages, shards, mailboxes and engine in one process, without Ray or a disk tier."""

import asyncio
import functools
import itertools
import os
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np

from ktray.attention.spec import pages_for
from ktray.exchange.link import Link
from ktray.exchange.mailbox import Mailbox
from ktray.experts.relay import Relay
from ktray.experts.shard import ExpertShard
from ktray.kvcache.copier import Copier
from ktray.kvcache.manager import PageManager
from ktray.kvcache.tiers import TierPlan
from ktray.messages.step import Chunk, StepCost, StepPlan
from ktray.models.model import Model
from ktray.planner.hardware import probe_hardware
from ktray.planner.planner import make_plan
from ktray.scheduler.driver import Workers
from ktray.scheduler.engine import Engine
from ktray.scheduler.guide_keeper import GuideCalls
from ktray.settings import parse_settings
from ktray.stage.stage import Stage
from tests.support.devices import numa_layout, share_evenly

_hardware = functools.cache(probe_hardware)


class Pipeline:
    def __init__(self, path, device="cpu", shards=1, before_stages=None, **options):
        """`before_stages` gets the mailboxes before any stage does.

        On a GPU, unless the options say otherwise, the cache, streaming and the shards each serve some experts.
        """
        shards = 2 if device == "cuda-shards" else shards
        defaults = {"kv_tokens": 1024, "max_batch_size": 4, "stages": 1, "numa_nodes": numa_layout(shards)}
        defaults |= {} if device == "cpu" else {"gpu_expert_cache": "25%"}
        settings = parse_settings({"model": str(path), "device": device.partition("-")[0]} | defaults | options)
        model = Model(path, settings.rope_scaling)
        self.plan = plan = make_plan(settings, model, _hardware())
        self.mailboxes = [[Mailbox(shard.layout) for shard in plan.shards] for _ in plan.stages]
        self.shards, self._relays = [ExpertShard(shard) for shard in plan.shards], []
        for shard, mailboxes in zip(self.shards, zip(*self.mailboxes, strict=True), strict=True):
            for layer in plan.host_expert_layers:
                experts = model.experts(layer)
                for part in (experts[:3], experts[3:]):  # as for a large model
                    shard.add_experts(layer, part)
                shard.finish_layer(layer)
            shard.serve(mailboxes if settings.shared_memory else [])
            if not settings.shared_memory:
                self._relays += [Relay(box, lambda call, _, shard=shard: shard.call(call)) for box in mailboxes]
        if before_stages:
            before_stages(self.mailboxes)
        with mock.patch.dict(os.environ, KTRAY_HOPPER="0" if device == "cuda-fa2" else "1"):
            self.stages = [Stage(plan, i, boxes, lambda _: None) for i, boxes in enumerate(self.mailboxes)]
        for stage, planned in zip(self.stages, plan.stages, strict=True):
            stage.device.exchange.attach([shard.slice_file() for shard in self.shards])
            if planned.stream_bytes:
                share_evenly(stage.device.exchange)
        self._link()

    def _link(self):
        for i, stage in enumerate(self.stages if self.plan.settings.shared_memory else []):
            link = Link([Mailbox(self.plan.link_layout(i)) for _ in range(self.plan.steps_in_flight)])
            stage.link_out = self.stages[(i + 1) % len(self.stages)].link_in = link

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for part in (*self.stages, *self._relays, *self.shards):
            part.close()

    def logits(self, sequences, prefill=None):
        """Teacher-forced logits for each sequence, all run side by side in scattered pages.

        The first `prefill` tokens of each go in chunks, and the rest one by one as in decoding.
        """
        free = np.random.default_rng(0).permutation(self.plan.pages).tolist()
        pages = [array("i", [free.pop() for _ in range(pages_for(len(tokens)))]) for tokens in sequences]
        results = [[] for _ in sequences]
        while True:
            chunks, budget = {}, self.plan.max_tokens
            for i, tokens in enumerate(sequences):
                start = len(results[i])
                size = min(max(1, (len(tokens) if prefill is None else prefill) - start), len(tokens) - start, budget)
                if size:
                    end, budget = start + size, budget - size
                    chunks[i] = Chunk(tuple(tokens[start:end]), start, pages[i][: pages_for(end)], None)
            if not chunks:
                return [np.stack(rows) for rows in results]
            values = np.concatenate([chunk.tokens for chunk in chunks.values()])
            for stage in self.stages:
                with stage.runner.run(StepPlan(0, (*chunks.values(),)), values, [*range(len(values))]) as output:
                    pass
                values = output.to("cpu", copy=True).numpy()
            rows = iter(values)
            for i, chunk in chunks.items():
                results[i] += itertools.islice(rows, chunk.size)

    def step(self, plan, sampled, upcoming):
        """On one stage after another."""
        residual, cost = None, StepCost()
        for stage in self.stages:
            result, residual = stage.step(plan, residual, sampled, upcoming)
            cost += result.cost
        return replace(result, cost=cost)

    def run(self, scenario, recovers=False):
        """Awaits `scenario(engine)`, and leaves the plans that the stages got in `steps`. It may replace `run_step`.

        If it `recovers` from a failure, it is with all KV kept, and `causes` lists them.
        """
        manager, sampled, self.steps = PageManager(self.plan.pages, TierPlan.of(self.plan)), {}, []

        def step(plan):
            def upcoming():
                return self.steps[plan.step + 1] if plan.step + 1 < len(self.steps) else None

            assert len(sampled) == plan.step, "a stage runs nothing after a step that failed"
            sampled[plan.step] = self.step(plan, sampled, upcoming)
            return sampled[plan.step]

        async def main(worker, page_worker):
            def run_step(plan):
                self.steps.append(StepPlan.decode(plan.encode()))
                return call(step, self.steps[-1])

            def call_store(stage, method, *arguments):
                return run_in(page_worker, getattr(stage.pages, method), *arguments)

            run_in = asyncio.get_running_loop().run_in_executor
            call = functools.partial(run_in, worker)
            copier = Copier([functools.partial(call_store, stage) for stage in self.stages], None, 1, None)
            guides = self.stages[-1].sampler.guides
            guide_calls = GuideCalls(*(functools.partial(run_in, None, each) for each in (guides.open, guides.close)))

            async def recover(held):
                await asyncio.gather(call(int), run_in(page_worker, int))  # both have done what they were given
                for stage in self.stages:
                    stage.settle()
                self._link()
                sampled.clear()
                self.steps = []
                manager.restart(held)
                self.engine.start(workers)

            def interrupted(cause):
                self.causes.append(cause)
                self._recovery = asyncio.create_task(recover(self.engine.suspend(cause)))

            self.engine = Engine(self.plan, interrupted=interrupted if recovers else None)
            self.run_step, self.causes = run_step, []
            order_pages = functools.partial(call, manager.fill)
            workers = Workers(lambda plan: self.run_step(plan), order_pages, copier, guide_calls)
            self.engine.start(workers)
            return await scenario(self.engine)

        with ThreadPoolExecutor(1) as worker, ThreadPoolExecutor(1) as page_worker:
            return asyncio.run(main(worker, page_worker))

    def generate(self, requests):
        return self.run(lambda engine: generate_all(engine, requests))

    def answers(self, requests):
        return self.run(lambda engine: answers_of(engine, requests))


async def answer_alone(engine, request):
    """Its tokens, and how much of its prompt was cached. The engine is left with nothing more to copy."""
    outputs = [output async for output in engine.generate(request)]
    await until_idle(engine)
    return [token for output in outputs for token in output.tokens], outputs[-1].cached_tokens


async def until_idle(engine):
    async with asyncio.timeout(120):
        while True:
            stats = engine.stats(0)
            if stats.free_pages == stats.total_pages and not (stats.running or stats.waiting or stats.cache.copying):
                return stats
            await asyncio.sleep(0.01)


async def answer_of(engine, request):
    """Its outputs, joined."""
    first, *rest = outputs = [output async for output in engine.generate(request)]
    assert not any(output.prompt_logprobs for output in rest)
    assert all(len(output.logprobs) == len(output.tokens) * (request.logprobs is not None) for output in outputs)
    tokens, logprobs = (sum((getattr(output, name) for output in outputs), ()) for name in ("tokens", "logprobs"))
    return replace(outputs[-1], tokens=tokens, logprobs=logprobs, prompt_logprobs=first.prompt_logprobs)


async def answers_of(engine, requests):
    """A request that fails gives its error."""
    return await asyncio.gather(*(answer_of(engine, request) for request in requests), return_exceptions=True)


async def generate_all(engine, requests):
    async def collect(request):
        return [token async for output in engine.generate(request) for token in output.tokens]

    return await asyncio.gather(*map(collect, requests))
