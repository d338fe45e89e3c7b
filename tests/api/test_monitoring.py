"""Health, metrics and draining."""

import threading
from contextlib import closing
from dataclasses import asdict

import pytest
from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.parser import text_string_to_metric_families

from ktray.api.access import ApiKey
from ktray.errors import UnavailableError
from ktray.messages.generation import Health, Output
from tests.api.samples import ASK
from tests.api.server import HANG, PATIENCE, serve
from tests.support.server import wait_until

OK, RECOVERING = Health("ok", 2), Health("recovering", 1, "shard 0 died")
LOADING, FAILED = Health("loading", progress={"weights": 0.25}), Health("failed", cause="stage 1 keeps dying")


@pytest.mark.parametrize(
    ("tiny", "agent", "status", "problem"),
    [
        (OK, OK, "ok", None),
        (OK, RECOVERING, "recovering", None),
        (RECOVERING, LOADING, "loading", "model 'org/agent' is loading"),
        (LOADING, FAILED, "failed", "model 'org/tiny' is loading; model 'org/agent' has failed: stage 1 keeps dying"),
    ],
)
def test_the_endpoint_is_as_ready_as_its_worst_model_and_always_alive(pair, tiny, agent, status, problem):
    pair.engines[0].state, pair.engines[1].state = tiny, agent
    expected = {"status": status, "models": {"org/tiny": asdict(tiny), "org/agent": asdict(agent)}}
    if problem:
        expected["error"] = {"message": problem, "type": "server_error", "param": None, "code": "engine_unavailable"}
    assert pair.call("GET", "/health") == (503 if problem else 200, expected)
    assert pair.call("GET", "/health/live") == (200, {"status": "alive"})


def test_health_can_be_asked_of_one_model(pair):
    pair.engines[0].state, pair.engines[1].state = FAILED, OK
    assert pair.call("GET", "/health?model=org/agent") == (200, {"status": "ok", "models": {"org/agent": asdict(OK)}})
    assert pair.call("GET", "/health?model=org/tiny")[0] == 503


def replica_families(model, engine):
    registry, labels = CollectorRegistry(), {"model_name": model, "engine": engine}
    Counter("ktray:prompt_tokens", "Tokens.", [*labels], registry=registry).labels(**labels).inc(5)
    Histogram("ktray:wait_seconds", "Waits.", [*labels], registry=registry).labels(**labels).observe(0.1)
    return [*registry.collect()]


def scrape(server, headers=None):
    """Each sample's value, by its name and the values of its labels."""
    with closing(server.send("GET", "/metrics", headers=headers)) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("content-type")[:25]) == (200, "text/plain; version=0.0.4")
        families = [*text_string_to_metric_families(response.read().decode())]
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert len(values) == len(samples)
    return values


def named(values, name):
    return {key[1:]: value for key, value in values.items() if key[0] == name}


def test_the_families_of_all_replicas_are_merged_at_every_scrape(pair):
    tiny, agent = pair.engines
    tiny.state, tiny.families = OK, replica_families("org/tiny", "0") + replica_families("org/tiny", "1")
    agent.families = replica_families("org/agent", "0")
    replicas = [("0", "org/tiny"), ("1", "org/tiny"), ("0", "org/agent")]
    for values in (scrape(pair), scrape(pair)):
        assert named(values, "ktray:prompt_tokens_total") == dict.fromkeys(replicas, 5)
        assert named(values, "ktray:wait_seconds_count") == dict.fromkeys(replicas, 1)
        assert named(values, "ktray:replicas_ready") == {("org/tiny",): 2, ("org/agent",): 1}


def test_metrics_outlive_an_engine(pair):
    pair.engine.failure, pair.engines[1].families = UnavailableError("gone"), replica_families("org/agent", "0")
    values = scrape(pair)
    assert named(values, "ktray:prompt_tokens_total") == {("0", "org/agent"): 5}
    assert named(values, "ktray:replicas_ready") == {("org/tiny",): 0, ("org/agent",): 1}


def test_requests_are_counted_by_handler_and_status_whatever_their_paths(agent_codec):
    key = {"x-api-key": "k"}
    expected = {
        ("/v1/completions", "200"): 1,
        ("/v1/completions", "400"): 1,
        ("/v1/completions", "500"): 1,
        ("/v1/models/{model}", "200"): 2,
        ("/v1/messages", "401"): 1,
        ("other", "404"): 2,
    }
    with serve(agent_codec, key=ApiKey.find("k", None)) as server:
        for path in ("/v1/models/a", "/v1/models/b/c", "/nowhere", "/elsewhere"):
            server.call("GET", path, headers=key)
        server.call("POST", "/v1/messages")
        for body in ({"prompt": "a"}, {}):
            server.call("POST", "/v1/completions", body, key)
        server.engine.script = [KeyError()]
        server.call("POST", "/v1/completions", {"prompt": "a"}, key)
        assert named(scrape(server, key), "ktray:http_requests_total") == expected


def test_a_drain_refuses_new_work_and_ends_with_the_last_accepted_request(agent_codec):
    gates = {ord("a"): threading.Event(), ord("b"): threading.Event()}
    with serve(agent_codec) as server:
        server.engine.script = lambda request: [Output((49,)), gates[request.prompt[-1]], Output((50,), "length")]
        stream = server.complete(prompt="a", stream=True)
        with closing(server.send("POST", "/v1/completions", {"prompt": "b"})) as whole:
            wait_until(lambda: server.engine.open == 2)
            drained = server.drain()

            with closing(server.send("POST", "/v1/messages", {"messages": ASK})) as connection:
                refused = connection.getresponse()
                assert (refused.status, refused.getheader("retry-after")) == (503, "10")
                assert b'"overloaded_error","message":"the server is shutting down' in refused.read()
            status, health = server.call("GET", "/health")
            assert (status, health["status"], health["error"]["code"]) == (503, "draining", "server_draining")
            assert health["models"]["org/tiny"]["status"] == "ok"
            assert scrape(server)["ktray:http_requests_total", "/v1/messages", "503"] == 1

            gates[ord("a")].set()
            assert "".join(chunk.choices[0].text for chunk in stream) == "12"
            assert server.call("GET", "/health/live")[0] == 200
            assert not drained.done()
            gates[ord("b")].set()
            drained.result(PATIENCE)
            assert b'"text":"12"' in whole.getresponse().read()
        server.drain().result(PATIENCE)


def test_a_drain_does_not_wait_for_a_client_that_has_left(bare_server):
    bare_server.engine.script = [HANG]
    with closing(bare_server.send("POST", "/v1/completions", {"prompt": [1]})):
        assert bare_server.engine.hanging.wait(PATIENCE)
        drained = bare_server.drain()
        assert not drained.done()
    drained.result(PATIENCE)
