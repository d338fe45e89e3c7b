"""The real actors on Ray, without Serve."""

import asyncio
import contextlib
import os
import shutil
import signal
import threading
from dataclasses import replace
from functools import partial

import pytest
import ray
from ray.exceptions import RayTaskError

from ktray.cluster import stage_client
from ktray.cluster.crew import MANAGER
from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import Request, Sampling, Steering
from ktray.settings import Settings
from tests.support.devices import CPU_AND_GPU, numa_layout
from tests.support.oracle import assert_greedy, assert_logprobs, greedy_requests, random_tokens, tolerance
from tests.support.pipeline import answer_alone, answers_of, generate_all, until_idle
from tests.support.tiny import tiny_model
from tests.support.worded import ENDLESS_GRAMMAR, worded_model

pytestmark = pytest.mark.usefixtures("cluster")


@contextlib.asynccontextmanager
async def started(model, **options):
    """With so short a stall, prompts go layer by layer while any stream runs. The shards serve every expert."""
    sizes = {"stages": 2, "chunk_size": 32, "kv_tokens": 512, "max_batch_size": 3, "max_stall": 1e-9}
    on_shards = {"gpu_expert_cache": "0", "expert_streaming": False}
    replica = Replica(Settings(model=str(model.path), **sizes | on_shards | options), Reporter())
    await replica.start()
    try:
        yield replica
    finally:
        replica.close()


async def signal_to(member, number):
    os.kill(await member.actor.__ray_call__.remote(lambda _: os.getpid()), number)


async def disturbed(replica, requests, disturb):
    """Their tokens, with `disturb` awaited once a step is in flight. That step is held until then."""
    driver = replica.engine._driver
    workers, paused = driver._workers, asyncio.Event()

    async def hold(step):
        paused.set()
        await disturbance
        return await step

    def run_step(plan):
        step = workers.run_step(plan)
        return hold(step) if plan.is_decode else step

    async def disturb_when_paused():
        await paused.wait()
        await disturb()
        await replica._interrupted.wait()

    driver._workers, disturbance = replace(workers, run_step=run_step), asyncio.create_task(disturb_when_paused())
    return await generate_all(replica.engine, requests)


def pids(replica):
    return {name: member.process.pid for name, member in replica.crew.members.items()}


def replaced(before, replica):
    return [name for name, pid in pids(replica).items() if pid != before[name]]


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_stages_and_shards_on_two_nodes_match_transformers_also_when_a_shard_dies(device):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, [3, 70, 17], 10)

    async def scenario():
        async with started(model, nodes=2, device=device) as replica:
            plan, wiring, before = replica.plan, replica.crew.wiring, pids(replica)
            assert {stage.expert_host for stage in plan.stages} == {0, 1}
            if device == "cpu":
                assert wiring.linked == [False, False]
                assert sorted(client.can_post(b"") for client in wiring.clients) == [False, True]
            answers = await generate_all(replica.engine, requests)
            answers += await disturbed(replica, requests, lambda: signal_to(replica.crew.shards[1], signal.SIGKILL))
            assert replaced(before, replica) == ["expert shard 1"]
            return answers

    for request, tokens in zip(2 * requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance(device, "safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_on_one_node_mailboxes_and_calls_give_the_same_until_the_replica_gives_up(device, monkeypatch):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, [3, 70, 17], 10)

    async def scenario():
        async with started(model, device=device, max_restarts=0) as replica:
            assert all(client.can_post(b"") for client in replica.crew.wiring.clients)
            answers = await generate_all(replica.engine, requests)
            with monkeypatch.context() as patch:
                patch.setattr(stage_client, "MAX_PLAN_BYTES", 0)
                answers += await generate_all(replica.engine, requests)
            assert (await replica.stats()).decode_steps > 0
            ray.kill(replica.crew.stages[1].actor)
            with pytest.raises(UnavailableError, match=r"stage 1 .*died.*given up after 0 restarts"):
                await generate_all(replica.engine, requests)
            assert replica.health.status == "failed"
            return answers

    for request, tokens in zip(2 * requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance(device, "safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "status", "cause"),
    [
        ("model-00002-of-00004.safetensors", "loading", "00004.safetensors .*has changed, so the model is being"),
        ("config.json", "failed", r"stage 1 did not load within \d+ s.*given up after 1 restarts"),
    ],
)
def test_a_successor_neither_loads_other_weights_nor_hangs_for_ever(tmp_path, file, status, cause):
    """Opening a pipe blocks, as a stalled mount does."""
    model = tiny_model("qwen3", "safetensors")
    model = replace(model, path=shutil.copytree(model.path, tmp_path / "model"))

    async def scenario():
        async with started(model, device="cpu", step_timeout=10, max_restarts=1) as replica:
            for node in replica.crew.weights._nodes:
                node.files.configs.clear()  # since a stalled mount changes no file
            os.mkfifo(tmp_path / "pipe")
            (tmp_path / "pipe").rename(model.path / file)
            ray.kill(replica.crew.stages[1].actor)
            with pytest.raises(UnavailableError, match=cause):
                await generate_all(replica.engine, greedy_requests(model, [3], 2))
            assert replica.health.status == status

    asyncio.run(scenario())


def poison(actor):
    """Its next step fails, on a GPU with an error that stays."""
    if actor._plan.stages[actor._index].gpu:
        import torch

        torch.zeros(1, device="cuda")[torch.ones(1, dtype=torch.int64, device="cuda") << 20] += 1
    else:
        actor._stage.runner.run = None


def hang(actor):
    actor._stage.step = lambda *_: threading.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_only_the_broken_actor_is_replaced_and_only_what_it_held_is_computed_again(device):
    model = tiny_model("qwen3", "safetensors")
    (earlier,) = greedy_requests(model, [100], 4)
    requests = greedy_requests(model, [3, 70, 17], 10)
    options = {"numa_nodes": numa_layout(2), "hang_timeout": 5, "step_timeout": 10}
    options |= {"gpu_expert_cache": "25%", "expert_streaming": True}

    def kill(name):
        return lambda crew: signal_to(crew.members[name], signal.SIGKILL)

    async def kill_two(crew):
        await asyncio.gather(kill("expert shard 0")(crew), kill(MANAGER)(crew))

    # With the actors that are replaced, and whether an earlier prompt stays cached.
    cases = [
        (kill("expert shard 1"), ["expert shard 1"], True),
        (kill("expert shard 1"), ["expert shard 1"], True),
        (kill("stage 1"), ["stage 1"], False),
        (kill_two, [MANAGER, "expert shard 0"], False),
    ]

    async def scenario():
        async with started(model, device=device, **options) as replica:
            crew, answers = replica.crew, []
            memory = {shard: file.name for shard, file in crew._slices.items()}
            for disturb, names, stays_cached in cases:
                await answer_alone(replica.engine, replace(earlier, cache_salt="earlier"))
                before = pids(replica)
                answers += await disturbed(replica, requests, partial(disturb, crew))
                assert sorted(replaced(before, replica)) == sorted(names)
                assert (await answer_alone(replica.engine, replace(earlier, cache_salt="earlier")))[
                    1
                ] == 96 * stays_cached
            assert len(memory) == 2
            assert memory == {shard: file.name for shard, file in crew._slices.items()}
            for damage in (poison, hang):
                before = pids(replica)
                with contextlib.suppress(RayTaskError):
                    await crew.stages[0].actor.__ray_call__.remote(damage)
                answers += await generate_all(replica.engine, requests)
                assert replaced(before, replica) == ["stage 0"]
            await until_idle(replica.engine)
            return answers

    for request, tokens in zip(6 * requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance(device, "safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_guides_and_reports_too_large_for_a_mailbox_reach_their_ends(device):
    worded = worded_model()
    scored = Request(tuple(random_tokens(worded.model, 1000)), 4, logprobs=2, prompt_logprobs=20)
    guided = [
        Request((5, 6), 20, Sampling(1.0), worded.ends, steering=Steering(grammar=grammar))
        for grammar in ('start: "yes" | "no"', ENDLESS_GRAMMAR)
    ]

    async def scenario():
        async with started(worded, device=device, chunk_size=1024, kv_tokens=1024) as replica:
            return await answers_of(replica.engine, [scored]) + await answers_of(replica.engine, guided)

    long, short, failed = asyncio.run(scenario())
    assert_logprobs(worded.model, scored, long, tolerance(device, "safetensors"))
    assert worded.text(short.tokens) in ("yes", "no")
    assert isinstance(failed, RequestError)
