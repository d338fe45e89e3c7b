"""A replica whose weight files change, on the real actors."""

import asyncio
import os
import shutil
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import ray

from ktray.cluster.crew import Crew
from ktray.errors import ModelError, UnavailableError
from ktray.messages.generation import Request
from ktray.weights.watch import WeightWatch
from tests.cluster.test_replica import signal_to, started
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, greedy_requests, random_tokens, tolerance
from tests.support.pipeline import generate_all
from tests.support.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
SHARD = "model-00002-of-00004.safetensors"


def with_other_weights(source, target):
    """Writes a file with the same header, in which the second half of the 16-bit weights has the opposite sign."""
    numbers = np.fromfile(source, np.uint16)
    numbers[len(numbers) // 2 :] ^= 0x8000
    numbers.tofile(target)
    return target


@pytest.fixture
def model(tmp_path):
    model = tiny_model("qwen3", "safetensors")
    with_other_weights(model.path / SHARD, tmp_path / "other")
    return replace(model, path=shutil.copytree(model.path, tmp_path / "model"))


def overwrite(model):
    """Without truncating it, so that no actor dies."""
    with (model.path / SHARD).open("r+b") as file:
        file.write((model.path.parent / "other").read_bytes())


def truncate(model):
    os.truncate(model.path / SHARD, 100)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.05)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("damage", [overwrite, truncate])
def test_a_stream_ends_with_the_cause_and_has_only_tokens_of_the_first_model(model, damage, device):
    request, tokens = Request(tuple(random_tokens(model, 20)), 480), []

    async def read(replica):
        async for output in replica.generate(request):
            tokens.extend(output.tokens)
            if len(tokens) == len(output.tokens):
                damage(model)
                await asyncio.sleep(0.5)  # in which the stages go on computing

    async def scenario():
        async with started(model, device=device) as replica:
            with pytest.raises(ModelError, match=f"{SHARD} .*was overwritten, so this answer cannot go on"):
                await read(replica)
            await until(lambda: replica.health.status == "loading")
            assert "was overwritten" in replica.health.cause

    asyncio.run(scenario())
    assert_greedy(model, replace(request, max_tokens=len(tokens)), tokens, tolerance(device, "safetensors"))


def test_another_node_is_asked_also_after_its_agent_was_replaced(model):
    """Both nodes have the same files here, so the engine's own node is left out of the check."""
    requests = greedy_requests(model, [3, 70], 10)

    async def scenario():
        async with started(model, device="cpu", nodes=2) as replica:
            weights = replica.crew.weights
            (other,) = weights._nodes = [node for node in weights._nodes if not node._watch]
            await signal_to(other.site.agent, signal.SIGKILL)
            answers = await generate_all(replica, requests)
            overwrite(model)
            with pytest.raises(UnavailableError, match=f"{SHARD} on {other.site.offer.name} was overwritten"):
                await generate_all(replica, requests)
            return answers

    for request, tokens in zip(requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance("cpu", "safetensors"))


def test_no_page_from_changed_weights_reaches_the_disk(model, tmp_path):
    """The mtime is restored, so the disk's own actor notices nothing."""
    first, second = greedy_requests(model, [100, 200], 2)

    def stored():
        return {path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size > 4096}

    async def scenario():
        async with started(model, device="cpu", cache_dir=str(tmp_path / "cache")) as replica:
            await generate_all(replica, [first])
            await until(lambda: len(stored()) == 100 // 16)
            replica._supervisor.cancel()  # so that the replica lives long enough to compute and save the pages
            status = (model.path / SHARD).stat()
            overwrite(model)
            os.utime(model.path / SHARD, ns=(status.st_atime_ns, status.st_mtime_ns))
            computing = asyncio.create_task(generate_all(replica.engine, [second]))
            await until(lambda: replica.health.status != "ok" or len(stored()) > 100 // 16)
            computing.cancel()
            assert (len(stored()), replica.health.status) == (100 // 16, "recovering")

    asyncio.run(scenario())


def test_deleted_files_and_a_stalled_mount_go_on_being_served_until_an_actor_has_to_load(model, monkeypatch):
    requests, mount = greedy_requests(model, [3, 70], 10), threading.Event()

    async def scenario():
        async with started(model, device="cpu", hang_timeout=5) as replica:
            with monkeypatch.context() as patch:
                patch.setattr(WeightWatch, "_by_stamp", lambda _: mount.wait() and None)
                answers = await generate_all(replica, requests)
                mount.set()
            shutil.rmtree(model.path)
            answers += await generate_all(replica, requests)
            ray.kill(replica.crew.shards[0].actor)
            await until(lambda: replica.health.status == "loading")
            assert "has changed, so the model is being loaded again" in replica.health.cause
            return answers

    for request, tokens in zip(2 * requests, asyncio.run(scenario()), strict=True):
        assert_greedy(model, request, tokens, tolerance("cpu", "safetensors"))


def rename_over(model):
    (model.path.parent / "other").rename(model.path / SHARD)


@pytest.mark.parametrize(
    ("damage", "before"),
    [(rename_over, "__init__"), (rename_over, "_load_experts"), (truncate, "_load_experts")],
)
def test_a_change_between_the_plan_and_the_end_of_the_load_fails_the_load(model, monkeypatch, damage, before):
    original = getattr(Crew, before)
    monkeypatch.setattr(Crew, before, lambda *arguments: damage(model) or original(*arguments))

    async def scenario():
        async with started(model, device="cpu"):
            pass

    with pytest.raises(ModelError, match=f"{SHARD} .*(has changed|was overwritten) during the load"):
        asyncio.run(scenario())
