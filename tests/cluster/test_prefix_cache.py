"""The three tiers on the real actors."""

import asyncio
import contextlib
import os
import signal
from unittest import mock

import numpy as np
import pytest
import ray
from ray.exceptions import RayActorError

from ktray.cluster.crew import MANAGER
from ktray.kvcache import copier
from ktray.kvcache.keys import KeyChain
from tests.cluster.test_replica import started
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.pipeline import answer_alone
from tests.support.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
FORM = "safetensors"


def pages_of_stage(actor, pages):
    plan = actor._plan
    memory = np.empty((len(pages), len(plan.stages[actor._index].layers), plan.page_bytes), np.uint8)
    actor._stage.device.attention.export_pages(pages, memory, range(len(pages)))
    return memory


async def answer_and_pages(replica, request):
    """Also the bytes of the prompt's full pages, as they now are on the device."""
    tokens, cached = await answer_alone(replica.engine, request)
    chain = KeyChain("")
    chain.extend(np.array(request.prompt, np.int32).tobytes())
    index = await replica.crew.members[MANAGER].actor.__ray_call__.remote(lambda manager: manager._pool.index)
    pages = [index[key] for key in chain.keys]
    parts = [await stage.actor.__ray_call__.remote(pages_of_stage, pages) for stage in replica.crew.stages]
    return tokens, cached, np.concatenate(parts, axis=1)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize(("family", "kv_dtype"), [("qwen3", "float16"), ("deepseek_v3", "fp8")])
def test_every_tier_restores_the_same_bytes_even_with_other_stages(family, kv_dtype, device, tmp_path):
    model = tiny_model(family, FORM)
    request, filler = greedy_requests(model, [200, 500], 10)
    options = {"device": device, "kv_dtype": kv_dtype, "cache_dir": str(tmp_path)}

    async def scenario():
        async with started(model, nodes=2, **options) as replica:
            runs = [await answer_and_pages(replica, request) for _ in range(2)]
            await answer_alone(replica.engine, filler)
            runs.append(await answer_and_pages(replica, request))
            counts = [(await replica.stats()).cache]
        async with started(model, stages=3, cache_ram="0", **options) as replica:
            runs.append(await answer_and_pages(replica, request))
            return runs, [*counts, (await replica.stats()).cache]

    runs, counts = asyncio.run(scenario())
    assert [cached for _, cached, _ in runs] == [0, 192, 192, 192]
    assert [(each.loaded, each.read) for each in counts] == [(12, 0), (0, 12)]
    assert len({page.tobytes() for page in runs[0][2]}) == 12
    for tokens, _, pages in runs:
        assert np.array_equal(pages, runs[0][2])
        assert tokens == runs[0][0] or device != "cpu"
        if kv_dtype == "float16":
            assert_greedy(model, request, tokens, tolerance(device, FORM))


def test_a_disk_that_hangs_or_dies_is_a_miss_and_one_warning(tmp_path, monkeypatch):
    model = tiny_model("qwen3", FORM)
    request, filler = greedy_requests(model, [200, 500], 10)

    async def after_filler(replica):
        await answer_alone(replica.engine, filler)
        return await answer_alone(replica.engine, request)

    async def scenario():
        async with started(model, device="cpu", stages=1, cache_ram="0", cache_dir=str(tmp_path)) as replica:
            disk, answers = replica.crew.disk.actor, [await answer_alone(replica.engine, request)]
            pid = await disk.__ray_call__.remote(lambda _: os.getpid())
            with monkeypatch.context() as patch:
                patch.setattr(copier, "_PATIENCE", 0.1)
                os.kill(pid, signal.SIGSTOP)
                answers.append(await after_filler(replica))
            os.kill(pid, signal.SIGKILL)
            while (await answer_alone(replica.engine, filler))[1] < 496 or not (await replica.stats()).cache.read:
                await answer_alone(replica.engine, request)  # until Ray has started it again
            answers.append(await after_filler(replica))
            ray.kill(disk)
            with contextlib.suppress(RayActorError):
                while True:
                    await disk.find.remote((), 0)
            return [*answers, await after_filler(replica)]

    logger = mock.Mock()  # `caplog` would count a line twice once Serve has set up its own
    monkeypatch.setattr("ktray.cluster.reporter.logger", logger)
    answers = asyncio.run(scenario())
    assert answers == [(answers[0][0], cached) for cached in (0, 0, 192, 0)]
    assert str(logger.info.call_args_list).count("the disk cache") == 1
