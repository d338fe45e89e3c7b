"""Replicas, models, redeploys and lost nodes, on one cluster that `serve deploy` changes from test to test."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from tests.support.pipeline import Pipeline
from tests.support.ray_cluster import application, started_cluster
from tests.support.server import answer, complete, get_json, is_gone, is_healthy, pinned_cpus, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", "gguf-quant")


@pytest.fixture(scope="module")
def shared():
    with started_cluster([{"num_cpus": 2}]) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared):
    yield shared
    shared.serve("shutdown", "--yes")
    wait_until(lambda: not shared.processes("StageActor") + shared.processes("ray::ProxyActor"))


def alone(model, requests):
    with Pipeline(model.path, kv_tokens=8192) as pipeline:
        return pipeline.generate(requests)


def finished(cluster):
    return [cluster.metric("request_success_total", engine=engine) for engine in "01"]


def test_two_replicas_share_the_load_keep_their_prefixes_and_stand_in_for_each_other(cluster, model):
    cluster.deploy(application(model=str(model.path), replicas=2))
    wait_until(lambda: cluster.metric("replicas_ready") == 2)
    first, second = map(pinned_cpus, cluster.processes("ShardActor"))
    assert first.isdisjoint(second)

    prompts = varied_requests(model, 6, 200, 2)
    assert [answer(cluster.client, request)[1] for request in 2 * prompts] == 6 * [0] + 6 * [192]

    requests, before = varied_requests(model, 8, 20, 800), finished(cluster)
    expected = alone(model, requests)
    assert Streams(cluster, requests).result() == expected
    assert [now - then for now, then in zip(finished(cluster), before, strict=True)] == [4, 4]

    before, prompts = finished(cluster), [[token] for token in range(8)]
    cluster.client.completions.create(model="any", prompt=prompts, max_tokens=300, extra_body={"ignore_eos": True})
    assert [now - then for now, then in zip(finished(cluster), before, strict=True)] == [4, 4]

    streams = Streams(cluster, requests).in_decode()
    cluster.processes("ServeReplica:ktray:Engine")[0].kill()
    assert streams.result() == expected
    assert cluster.metric("resumed_requests_total") == 4
    wait_until(lambda: cluster.metric("replicas_ready") == 2)


def test_two_models_answer_to_their_names(cluster, model):
    models = {"org/first": model, "second": tiny_model("granite", "gguf-quant")}
    cluster.deploy(application(models=[{"model": str(each.path), "model_name": name} for name, each in models.items()]))
    assert [each.id for each in cluster.client.models.list()] == [*models]
    for name, each in models.items():
        requests = varied_requests(each, 2, 20, 20)
        assert Streams(cluster, requests, name).result() == alone(each, requests)
        assert cluster.metric("generation_tokens_total", model_name=name) == 40
    with pytest.raises(openai.NotFoundError, match="org/first"):
        cluster.client.completions.create(model="third", prompt=[1])


def test_a_queue_adds_a_replica_and_idleness_removes_it(cluster, model):
    quick = {"upscale_delay_s": 1, "downscale_delay_s": 5, "metrics_interval_s": 0.5, "look_back_period_s": 2}
    scaling = {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 2} | quick
    overrides = [{"name": "Engine", "autoscaling_config": scaling}]
    cluster.deploy(application(model=str(model.path), max_replicas=2, max_batch_size=2, deployments=overrides))
    assert cluster.metric("replicas_ready") == 1
    requests = varied_requests(model, 8, 20, 800)
    expected = alone(model, requests)

    def is_doubled():
        assert Streams(cluster, requests).result() == expected
        return all(finished(cluster))

    wait_until(is_doubled, 300)
    wait_until(lambda: len(cluster.processes("StageActor")) == 1)
    wait_until(lambda: {s.labels["engine"] for s in cluster.samples() if "engine" in s.labels} == {"0"})


def test_a_redeploy_and_a_removal_let_running_streams_finish(cluster, model):
    """The manager is stopped meanwhile, so that the streams cannot end before Serve has acted."""
    options = {"model": str(model.path), "hang_timeout": 300}
    cluster.deploy(application(**options))
    requests = varied_requests(model, 2, 20, 2000)
    expected = alone(model, requests)

    def drains(change, is_under_way):
        (manager,), streams = cluster.processes("KVCacheManager"), Streams(cluster, requests).in_decode()
        manager.suspend()
        change()
        wait_until(is_under_way)
        time.sleep(5)
        manager.resume()
        assert streams.result() == expected
        wait_until(lambda: not manager.is_running())

    drains(
        lambda: cluster.submit(application(**options, context_length=5000)), lambda: "STOPPING" in str(cluster.status())
    )
    wait_until(lambda: cluster.status()["status"] == "RUNNING")
    assert (cluster.stats()["context_length"], cluster.metric("resumed_requests_total")) == (5000, 0)
    drains(lambda: cluster.submit({"applications": []}), lambda: not is_healthy(cluster.url))


def test_a_redeploy_may_change_the_replicas_and_the_model_and_no_answer_mixes_two(cluster, model):
    models = {"first": model, "second": tiny_model("granite", "gguf-quant")}
    (request,) = varied_requests(models["second"], 1, 20, 8)
    expected = {name: alone(each, [request])[0] for name, each in models.items()}
    refusals = set()

    def answers_as(name, replicas):
        options = {"max_tokens": 8, "temperature": 0, "extra_body": {"return_token_ids": True}}
        try:
            reply = cluster.client.completions.create(model="any", prompt=request.prompt, **options)
        except openai.APIStatusError as error:
            refusals.add((error.status_code, error.code))
            return False
        assert reply.choices[0].token_ids == expected[reply.model]
        return reply.model == name and cluster.metric("replicas_ready") == replicas

    cluster.deploy(application(model=str(model.path), model_name="first"))
    for name, replicas in [("first", 2), ("second", 1)]:
        cluster.submit(application(model=str(models[name].path), model_name=name, replicas=replicas))
        wait_until(partial(answers_as, name, replicas), 300)
    wait_until(lambda: cluster.status()["status"] == "RUNNING")
    assert refusals <= {(503, "engine_unavailable")}


def refused_redeploy(cluster, config, cause):
    """Requests are sent all the while, and every one is answered."""
    (request,) = varied_requests(tiny_model("qwen3", "gguf-quant"), 1, 20, 4)
    expected, before = complete(cluster.client, request), cluster.processes("StageActor")

    def has_failed():
        assert complete(cluster.client, request) == expected
        status = cluster.status()
        return status["status"] == "DEPLOY_FAILED" and cause in " ".join(str(status).split())

    cluster.submit(config)
    wait_until(has_failed, 400)
    wait_until(lambda: has_failed() and cluster.processes("StageActor") == before)


def test_a_bad_config_is_refused_before_the_running_one_is_stopped(cluster, model, tmp_path):
    """The running replica has the whole node."""
    good = {"model": str(model.path)}
    cluster.deploy(application(**good))
    for change, cause in [
        ({"chunk_sise": 1}, "did you mean chunk_size"),
        ({"model": str(tmp_path / "typo.gguf")}, "typo.gguf does not exist"),
        ({"stages": 9}, "more than the model's 3 layers"),
        ({"kv_tokens": 10**10}, "short"),
        ({"device": "cuda", "cluster_wait": 0}, "needs an NVIDIA GPU"),
        ({"chat_template": "typo.jinja"}, "typo.jinja is neither a file"),
        ({"api_key_file": str(tmp_path / "typo")}, "--api-key-file"),
    ]:
        refused_redeploy(cluster, application(**good | change), cause)
    cluster.submit(application(**good, context_length=5000))
    wait_until(lambda: cluster.status()["status"] == "RUNNING" and cluster.stats()["context_length"] == 5000, 300)


def test_with_room_for_both_the_old_replica_serves_until_a_new_one_has_loaded(cluster, model):
    """The first new one passes the check, and then loses its stage while it loads."""
    old, new = ({"model": str(each.path), "expert_threads": 1} for each in (model, tiny_model("granite", "gguf-quant")))
    cluster.deploy(application(**old))
    (stage,) = cluster.processes("StageActor")
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: wait_until(lambda: {*cluster.processes("StageActor")} - {stage}, 400).pop().kill())
        refused_redeploy(cluster, application(**new), "stage 0 died")
    assert [each.id for each in cluster.client.models.list()] == [model.path.stem]

    def is_replaced():
        assert cluster.client.completions.create(model="any", prompt=[1], max_tokens=2).usage.prompt_tokens == 1
        return is_gone(stage) and cluster.status()["status"] == "RUNNING"

    cluster.submit(application(**old, context_length=5000))
    wait_until(is_replaced, 400)
    assert cluster.stats()["context_length"] == 5000


def test_a_replica_that_gives_up_is_a_clear_503_and_then_replaced(cluster, model):
    cluster.deploy(application(model=str(model.path), max_restarts=1))
    streams = Streams(cluster, varied_requests(model, 2, 20, 7000)).in_decode()
    for _ in range(2):
        (shard,) = wait_until(lambda: cluster.processes("ShardActor"))
        shard.kill()
        shard.wait()
    with pytest.raises(openai.APIError, match=r"expert shard 0 .*given up after 1 restarts"):
        streams.result()
    cluster.wait_until_healthy()
    requests = varied_requests(model, 1, 20, 20)
    assert Streams(cluster, requests).result() == alone(model, requests)


def test_a_cluster_that_lacks_a_gpu_says_so_and_fails(cluster, model):
    cluster.submit(application(model=str(model.path), device="cuda", cluster_wait=2))
    wait_until(lambda: cluster.status().get("status") == "DEPLOY_FAILED")
    assert "needs an NVIDIA GPU" in " ".join(str(cluster.status()).split())
    with pytest.raises(openai.InternalServerError, match=r"after 2 s .*needs an NVIDIA GPU") as refusal:
        cluster.client.completions.create(model="any", prompt=[1])
    assert refusal.value.status_code == 503


def test_a_missing_node_is_waited_for_and_a_lost_one_is_made_up_for(model):
    experts = {"num_cpus": 1, "labels": {"ktray.role": "experts"}}
    with started_cluster([{"num_cpus": 1, "labels": {"ktray.role": "stages"}}]) as cluster:
        cluster.submit(application(model=str(model.path), nodes=2))
        wait_until(lambda: "is to run on 2 nodes" in str(cluster.health()))
        assert cluster.health()["status"] == "loading"
        assert get_json(f"{cluster.url}/health/live")[0] == 200
        cluster.add_node(**experts)
        cluster.wait_until_healthy()

        cluster.add_node(**experts)
        requests = varied_requests(model, 8, 20, 300)
        streams = Streams(cluster, requests).in_decode()
        cluster.lose_node(1)
        assert streams.result() == alone(model, requests)
        assert [*map(cluster.node_of, cluster.processes("ShardActor"))] == [2]

        # With no node to spare, the router still knows the limits, and holds a request only for so long.
        context_length = cluster.stats()["context_length"]
        cluster.lose_node(2)
        wait_until(lambda: "is to run on 2 nodes" in str(cluster.health()))
        with pytest.raises(openai.BadRequestError, match=f"maximum context length is {context_length}"):
            cluster.client.completions.create(model="any", prompt=[1] * (context_length + 1))
        with pytest.raises(openai.InternalServerError, match=r"loading the model.*is to run on 2 nodes") as refusal:
            cluster.client.completions.create(model="any", prompt=[1])
        assert refusal.value.status_code == 503
