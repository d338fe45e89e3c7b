"""Placement on a node whose GPUs exist only for Ray and for a stand-in nvidia-smi. Nothing is loaded."""

import asyncio
import os
from unittest import mock

import pytest
import torch

from ktray.cluster import placement
from ktray.cluster.placement import place
from ktray.cluster.reporter import Reporter
from ktray.planner.planner import LacksHardware
from ktray.settings import Settings
from tests.cluster.conftest import STORE_BYTES
from tests.planner.machines import RTX_3090, write_nvidia_smi
from tests.support.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the head has real GPUs")]


@pytest.fixture(scope="module", autouse=True)
def gpu_node(cluster, tmp_path_factory):
    tool = tmp_path_factory.mktemp("bin") / "nvidia-smi"
    write_nvidia_smi(tool, [RTX_3090] * 4)
    with mock.patch.dict(os.environ, PATH=f"{tool.parent}:{os.environ['PATH']}"):
        node = cluster.add_node(num_cpus=8, num_gpus=4, node_ip_address="127.0.0.1", object_store_memory=STORE_BYTES)
    yield
    cluster.remove_node(node)


def cards_of(settings, replicas, started):
    """Of each of the replicas that are started together."""

    async def scenario():
        placed = await asyncio.gather(
            *(place(settings, replicas, Reporter()) for _ in range(started)), return_exceptions=True
        )
        for each in placed:
            if not isinstance(each, Exception):
                each.release()
        return [each if isinstance(each, Exception) else {s.gpu.uuid for s in each.plan.stages} for each in placed]

    return asyncio.run(scenario())


def test_a_lone_replica_takes_the_node_with_gpus_and_as_many_as_it_asks_for():
    model = str(tiny_model("qwen3", "safetensors").path)
    assert [*map(len, cards_of(Settings(model=model), 1, 1))] == [3]
    assert [*map(len, cards_of(Settings(model=model, stages=1), 1, 1))] == [1]


def test_replicas_get_different_cards_and_one_too_many_is_told_so(monkeypatch):
    monkeypatch.setattr(placement, "_EXIT_SECONDS", 20)
    settings = Settings(model=str(tiny_model("qwen3", "safetensors").path), cluster_wait=0, drain_timeout=0)
    outcomes = cards_of(settings, 2, 3)
    (refusal,) = [each for each in outcomes if isinstance(each, LacksHardware)]
    first, second = [each for each in outcomes if each is not refusal]
    assert (len(first), len(second), len(first | second)) == (2, 2, 4)
    assert "free" in str(refusal)
