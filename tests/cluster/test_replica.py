"""The real actors on Ray, without Serve."""

import asyncio

import pytest
import ray

from ktray.cluster.replica import Replica
from ktray.cluster.reporter import Reporter
from ktray.errors import UnavailableError
from ktray.settings import Settings
from tests.support.devices import CPU_AND_GPU, numa_layout
from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.pipeline import generate_all
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("cluster")


class SpreadReplica(Replica):
    """Puts some actors on the other node, where the handshakes must find that no memory is shared."""

    def _spawn(self, name, kind, *arguments, **options):
        if name in ("stage 1", "expert shard 1"):
            options |= {"scheduling_strategy": "DEFAULT", "resources": {"elsewhere": 1}}
        return super()._spawn(name, kind, *arguments, **options)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_stages_and_shards_on_two_nodes_match_transformers_until_a_shard_dies(device):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, [3, 70, 17], 10)
    options = {
        "stages": 2,
        "numa_nodes": numa_layout(2),
        "chunk_size": 32,
        "kv_tokens": 512,
        "max_batch_size": 3,
        "gpu_expert_cache": 0,
        "expert_streaming": False,
    }

    async def scenario():
        replica = SpreadReplica(Settings(model=str(model.path), device=device, **options), Reporter())
        await replica.start()
        try:
            assert replica._linked == [False, False]
            answers = await generate_all(replica.engine, requests)
            ray.kill(replica.actors["expert shard 1"])
            with pytest.raises(UnavailableError, match=r"expert shard 1 .*died"):
                await generate_all(replica.engine, requests)
            return answers
        finally:
            replica.close()
            for actor in replica.actors.values():
                ray.kill(actor)

    for request, tokens in zip(requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance(device, "safetensors"))
