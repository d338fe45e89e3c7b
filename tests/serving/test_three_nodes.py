"""`serve deploy` on three nodes: two for stages, and one for experts."""

import json
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from tests.support.pipeline import Pipeline
from tests.support.ray_cluster import application, started_cluster
from tests.support.server import KTRAY, get_json, pinned_cpus, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

NODES = [{"num_cpus": 1, "labels": {"ktray.role": role}} for role in ("stages", "stages", "experts")]
SIZES = {"kv_tokens": 8192, "chunk_size": 64, "max_batch_size": 8}


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", "gguf-quant")


@pytest.fixture(scope="module")
def cluster(model):
    with started_cluster(NODES) as cluster:
        cluster.deploy(application(model=str(model.path), nodes=3, **SIZES))
        yield cluster


def on_one_node(model, requests):
    with Pipeline(model.path, **SIZES) as pipeline:
        return pipeline.generate(requests)


def test_each_node_has_its_part(cluster):
    assert sorted(map(cluster.node_of, cluster.processes("StageActor"))) == [0, 1]
    assert [*map(cluster.node_of, cluster.processes("ShardActor"))] == [2]
    deployment = cluster.stats()["deployment"]
    assert len({part["node"] for part in deployment["stages"] + deployment["shards"]}) == 3


def test_the_results_are_those_of_one_node_to_the_bit(cluster, model):
    (request,) = varied_requests(model, 1, 150, 20)
    with Pipeline(model.path, **SIZES) as pipeline:
        (expected,) = pipeline.answers([replace(request, logprobs=0)])
    options = {"max_tokens": 20, "temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
    (choice,) = cluster.client.completions.create(model="any", prompt=list(request.prompt), **options).choices
    assert choice.logprobs.token_logprobs == [each.chosen for each in expected.logprobs]


def test_no_two_actors_pin_the_same_core(cluster):
    actors = cluster.processes("StageActor") + cluster.processes("ShardActor")
    pinned = [*map(pinned_cpus, actors)]
    assert sum(map(len, pinned)) == len(set().union(*pinned))


def test_streams_outlive_a_shard_and_the_metrics_tell(cluster, model):
    requests = varied_requests(model, 8, 30, 150)
    before = cluster.metric("generation_tokens_total"), cluster.metric("time_to_first_token_seconds_count")
    streams = Streams(cluster, requests).in_decode()
    cluster.processes("ShardActor")[0].kill()
    assert streams.result() == on_one_node(model, requests)

    cluster.wait_until_idle()
    assert get_json(f"{cluster.url}/health")[1]["status"] == "ok"
    assert cluster.metric("generation_tokens_total") - before[0] == 8 * 150
    assert cluster.metric("time_to_first_token_seconds_count") - before[1] == 8
    assert cluster.metric("actor_restarts_total") == cluster.metric("actor_restarts_total", actor="expert shard 0") == 1
    assert cluster.metric("kv_cache_usage_perc") == cluster.metric("num_requests_running") == 0
    assert all(cluster.metric("stage_seconds_total", stage=stage) > 0 for stage in "01")
    wait_until(lambda: cluster.metric("expert_read_bytes_total", shard="0") > 0)
    names = {sample.name for sample in cluster.samples()}
    dashboard = "".join(path.read_text() for path in (Path(__file__).parents[2] / "k8s").rglob("*.json"))
    assert set() < {*re.findall(r"ktray:\w+", dashboard)} <= names


def test_ktray_plan_reads_the_cluster_and_states_the_cost(cluster, model):
    command = [*KTRAY, "plan", model.path, "--address", cluster.address, "--nodes", "3", "--json"]
    report = json.loads(subprocess.run(command, env=cluster.env, capture_output=True, check=True).stdout)
    assert len(report["hosts"]) == 3
    assert min(report["decode"]["remote_stage_ms"], report["decode"]["remote_shard_ms"]) > 0
