"""The key, CORS, the queue's limit, silence and clients that do not read."""

import itertools
import json
import socket
import threading
from contextlib import ExitStack, closing
from functools import partial

import pytest

from ktray.api import endpoint, page
from ktray.api.access import KEY_VARIABLE, ApiKey
from ktray.api.stalls import DropStalled
from ktray.errors import KtrayError
from ktray.messages.generation import Health, Output
from ktray.settings import Settings, parse_settings
from tests.api.samples import ASK, CALLS, WEATHER
from tests.api.server import HANG, PATIENCE, grouped, serve
from tests.chat.files import EOS
from tests.support.server import wait_until

ORIGIN = "http://chat.example"


@pytest.fixture(scope="module")
def locked(agent_codec):
    settings = Settings(model="m", cors_origins=ORIGIN, max_batch_size=1, max_queue=1)
    with serve(agent_codec, settings, ApiKey.find("sesame", None)) as server:
        yield server


def head(server, method, path, headers, body=None):
    with closing(server.send(method, path, body, headers)) as connection:
        return connection.getresponse()


def test_every_route_but_health_and_the_page_needs_the_key(locked):
    key = {"Authorization": "Bearer sesame"}
    paths = locked.call("GET", "/openapi.json", headers=key)[1]["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 15
    assert {"/health", "/health/live", "/metrics"} <= paths.keys()
    for method, path in [*routes, ("GET", "/openapi.json"), ("GET", "/nowhere"), ("GET", "/page/../stats")]:
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}, {"x-api-key": "é"}):
            is_open = path in ("/health", "/health/live")
            assert head(locked, method, path, wrong).status == (200 if is_open else 401), path
    assert {head(locked, "GET", path, {}).status for path in page.FILES} == {200}
    assert head(locked, "GET", "/stats", {"x-api-key": "sesame", "Authorization": "Bearer other"}).status == 200


def test_health_gives_causes_only_for_the_key(locked, monkeypatch):
    monkeypatch.setattr(locked.engine, "state", Health("loading", 0, "reading /models/secret", {"weights": 0.5}))
    for headers in ({}, {"x-api-key": "wrong"}):
        status, answer = locked.call("GET", "/health", headers=headers)
        assert (status, answer["models"]) == (503, {"m": {"status": "loading", "progress": {"weights": 0.5}}})
        assert answer["error"]["message"] == "model 'm' is loading"
    answer = locked.call("GET", "/health", headers={"x-api-key": "sesame"})[1]
    assert answer["models"]["m"]["cause"] == "reading /models/secret"
    assert answer["error"]["message"] == "model 'm' is loading: reading /models/secret"


def test_a_refusal_has_the_form_of_its_protocol(locked):
    assert locked.call("POST", "/v1/responses")[1]["error"]["code"] == "invalid_api_key"
    assert locked.call("POST", "/v1/messages")[1]["error"]["type"] == "authentication_error"
    assert "API key" in locked.call("POST", "/api/chat")[1]["error"]


def test_the_flag_beats_the_file_and_that_beats_the_environment(tmp_path, monkeypatch):
    (file := tmp_path / "key").write_text("filed\n")
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    assert ApiKey.find(None, None) is None
    monkeypatch.setenv(KEY_VARIABLE, "exported")
    found = [ApiKey.find("given", str(file)), ApiKey.find(None, str(file)), ApiKey.find(None, None)]
    assert found == [ApiKey.find(key, None) for key in ("given", "filed", "exported")]
    assert len({*found}) == 3


def test_a_key_that_is_empty_unreadable_or_among_serves_args_is_refused_unseen(tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "")
    for find, cause in [
        (partial(ApiKey.find, None, None), KEY_VARIABLE),
        (partial(ApiKey.find, "sesame\nstreet", None), "one line"),
        (partial(ApiKey.find, None, str(tmp_path / "absent")), "No such file"),
        (partial(parse_settings, {"model": "m", "api-key": "sesame"}), "api_key_file"),
    ]:
        with pytest.raises(KtrayError, match=cause) as refusal:
            find()
        assert "sesame" not in str(refusal.value)


def test_only_named_origins_pass_cors_and_their_preflight_needs_no_key(locked, server):
    def allowed(server, origin):
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        return head(server, "OPTIONS", "/v1/chat/completions", asking).getheader("access-control-allow-origin")

    assert [allowed(locked, ORIGIN), allowed(locked, "http://other.example"), allowed(server, ORIGIN)] == [
        ORIGIN,
        None,
        None,
    ]
    assert head(locked, "GET", "/stats", {"Origin": ORIGIN}).getheader("access-control-allow-origin") == ORIGIN


def test_a_full_queue_gives_429_until_a_place_is_free(locked):
    key, body = {"x-api-key": "sesame"}, {"prompt": "a", "stream": True}
    locked.engine.script = [HANG]
    with ExitStack() as open_requests:
        for count in (1, 2):
            open_requests.enter_context(closing(locked.send("POST", "/v1/completions", body, key)))
            wait_until(lambda count=count: locked.engine.open == count)
        refused = head(locked, "POST", "/v1/completions", key, body)
        assert (refused.status, refused.getheader("retry-after")) == (429, "5")
        assert head(locked, "GET", "/v1/models", key).status == 200
    locked.engine.reset()
    wait_until(lambda: head(locked, "POST", "/v1/completions", key, body | {"n": 5}).status == 200)


@pytest.mark.parametrize(
    ("path", "body", "is_heartbeat"),
    [
        ("/v1/completions", {"prompt": "a"}, lambda event: event["choices"][0]["text"] == ""),
        ("/v1/chat/completions", {"messages": ASK}, lambda event: event["choices"][0]["delta"] == {"content": ""}),
        ("/v1/responses", {"input": "a"}, lambda event: event["type"] == "response.in_progress"),
        ("/v1/messages", {"messages": ASK}, lambda event: event["type"] == "ping"),
        ("/api/chat", {"messages": ASK}, lambda event: event["message"]["content"] == "" and not event["done"]),
    ],
)
def test_events_flow_while_the_engine_is_silent(agent, monkeypatch, path, body, is_heartbeat):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.01)
    agent.engine.script = [gate := threading.Event(), Output(tuple(b"late"), "length")]
    with closing(agent.send("POST", path, body | {"stream": True})) as connection:
        response = connection.getresponse()
        events = (json.loads(line.removeprefix(b"data: ")) for line in response if b"{" in line)
        assert all(map(is_heartbeat, itertools.islice(events, 2, 5)))
        gate.set()
        assert b"late" in response.read()


def test_events_flow_while_a_call_is_buffered(agent, monkeypatch):
    """Here the engine is never silent."""
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.0)
    agent.engine.script = grouped([*CALLS[0].encode(), EOS], 1, "stop")
    lines = [*agent.ollama.chat("m", ASK, tools=[{"type": "function", "function": WEATHER}], stream=True)]
    assert [bool(line.message.tool_calls) for line in lines].index(True) > len(CALLS[0]) // 2


def test_a_client_that_stops_reading_is_dropped(agent_codec):
    with serve(agent_codec, wrap=partial(DropStalled, seconds=0.2)) as server, socket.socket() as client:
        server.engine.script = itertools.repeat(Output(tuple(b"a" * 4096)))
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", server.port))
        body = b'{"prompt": "a", "stream": true}'
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
        assert server.engine.closed.wait(PATIENCE)
        server.engine.reset()
        assert server.complete(prompt="a").choices[0].text == "ok"
