"""The real actors on Ray, without Serve."""

import asyncio
import contextlib

import pytest
import ray

from ktray.cluster import stage_client
from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import Request, Sampling, Steering
from ktray.settings import Settings
from tests.support.devices import CPU_AND_GPU, numa_layout
from tests.support.oracle import assert_greedy, assert_logprobs, greedy_requests, random_tokens, tolerance
from tests.support.pipeline import answers_of, generate_all
from tests.support.tiny import tiny_model
from tests.support.worded import ENDLESS_GRAMMAR, worded_model

pytestmark = pytest.mark.usefixtures("cluster")


class SpreadReplica(Replica):
    """Puts some actors on the other node, where the handshakes must find that no memory is shared."""

    def _spawn(self, name, kind, *arguments, **options):
        if name in ("stage 1", "expert shard 1"):
            options |= {"scheduling_strategy": "DEFAULT", "resources": {"elsewhere": 1}}
        return super()._spawn(name, kind, *arguments, **options)


@contextlib.asynccontextmanager
async def started(kind, model, **options):
    """With so short a stall, prompts go layer by layer while any stream runs. The shards serve every expert."""
    sizes = {"stages": 2, "chunk_size": 32, "kv_tokens": 512, "max_batch_size": 3, "max_stall": 1e-9}
    on_shards = {"gpu_expert_cache": "0", "expert_streaming": False}
    replica = kind(Settings(model=str(model.path), **sizes | on_shards | options), Reporter())
    await replica.start()
    try:
        yield replica
    finally:
        replica.close()
        for actor in replica.actors.values():
            ray.kill(actor)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_stages_and_shards_on_two_nodes_match_transformers_until_a_shard_dies(device):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, [3, 70, 17], 10)

    async def scenario():
        async with started(SpreadReplica, model, device=device, numa_nodes=numa_layout(2)) as replica:
            assert replica._linked == [False, False]
            assert [client.can_post(b"") for client in replica._clients] == [True, False]
            answers = await generate_all(replica.engine, requests)
            ray.kill(replica.actors["expert shard 1"])
            with pytest.raises(UnavailableError, match=r"expert shard 1 .*died"):
                await generate_all(replica.engine, requests)
            return answers

    for request, tokens in zip(requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance(device, "safetensors"))


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_on_one_node_mailboxes_and_calls_give_the_same_until_a_stage_dies(device, monkeypatch):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, [3, 70, 17], 10)

    async def scenario():
        async with started(Replica, model, device=device) as replica:
            assert all(client.can_post(b"") for client in replica._clients)
            answers = await generate_all(replica.engine, requests)
            with monkeypatch.context() as patch:
                patch.setattr(stage_client, "MAX_PLAN_BYTES", 0)
                answers += await generate_all(replica.engine, requests)
            await replica.actors["stage 0"].__ray_ready__.remote()
            assert (await replica.stats()).decode_steps > 0
            ray.kill(replica.actors["stage 1"])
            with pytest.raises(UnavailableError, match=r"stage 1 .*died"):
                await generate_all(replica.engine, requests)
            return answers

    for request, tokens in zip(2 * requests, asyncio.run(scenario()), strict=True):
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
        async with started(Replica, worded, device=device, chunk_size=1024, kv_tokens=1024) as replica:
            return await answers_of(replica.engine, [scored]) + await answers_of(replica.engine, guided)

    long, short, failed = asyncio.run(scenario())
    assert_logprobs(worded.model, scored, long, tolerance(device, "safetensors"))
    assert worded.text(short.tokens) in ("yes", "no")
    assert isinstance(failed, RequestError)
