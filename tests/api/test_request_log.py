import re
import secrets
import shlex
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from ray.exceptions import TaskCancelledError

from ktray.api.access import ApiKey
from ktray.errors import UnavailableError
from ktray.messages.generation import Output
from ktray.settings import Settings
from tests.api.samples import ASK
from tests.api.server import CONTEXT, HANG, PATIENCE, serve
from tests.chat.files import EOS
from tests.support.server import wait_until

WORD, DEATH = Output(tuple(b"one")), UnavailableError("stage 0 died")


class Log:
    """Knows its test's lines by a header, since a line is written after its answer is sent."""

    def __init__(self, caplog):
        self._caplog, self.tag = caplog, secrets.token_hex(4)
        self.header = {"x-request-id": self.tag}

    def lines(self):
        texts = [record.getMessage() for record in self._caplog.records if record.name == "ktray.requests"]
        return [dict(word.split("=") for word in shlex.split(text)) for text in texts if self.tag in text]

    def only_line(self):
        (line,) = wait_until(self.lines)
        return line

    def answer(self, server, path, body, method="POST"):
        with closing(server.send(method, path, body, self.header)) as connection:
            return connection.getresponse().read().decode()


@pytest.fixture
def log(caplog):
    caplog.set_level("INFO", "ktray.requests")
    return Log(caplog)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "Rain?"}),
        ("/v1/chat/completions", {"messages": ASK}),
        ("/v1/responses", {"input": "Rain?"}),
        ("/v1/messages", {"messages": ASK}),
        ("/api/chat", {"messages": ASK}),
    ],
)
def test_an_answer_is_logged_with_its_id_and_counts_and_no_text(pair, log, path, body, stream):
    engine = pair.engines[1]
    engine.script = [WORD, Output((EOS,), "stop", cached_tokens=2)]
    answer = log.answer(pair, path, body | {"model": "org/agent", "stream": stream})
    line = log.only_line()
    assert line.pop("id").startswith("req_") if path == "/api/chat" else f'"id":"{line.pop("id")}"' in answer
    assert timedelta(0) <= datetime.now(UTC) - datetime.fromisoformat(line.pop("time")) < timedelta(minutes=5)
    assert 0 <= float(line.pop("first_token").removesuffix("s")) <= float(line.pop("total").removesuffix("s"))
    assert line == {
        "x_request_id": log.tag,
        "route": path,
        "model": "org/agent",
        "status": "200",
        "outcome": "stop",
        "prompt_tokens": str(len(engine.request.prompt)),
        "cached_tokens": "2",
        "completion_tokens": "4",
    }


@pytest.mark.parametrize(
    ("path", "body", "script", "ending"),
    [
        ("/tokenize", {"prompt": "a"}, [], ("200", "ok")),
        ("/v1/completions", b"{", [], ("400", "bad_request")),
        ("/v1/completions", {"prompt": "a", "model": "other"}, [], ("404", "model_not_found")),
        ("/v1/embeddings", {}, [], ("404", "not_found")),
        ("/v1/completions", {"prompt": "a"}, [WORD, DEATH], ("503", "engine_unavailable")),
        ("/v1/completions", {"prompt": "a", "stream": True}, [WORD, DEATH], ("200", "engine_unavailable")),
        ("/v1/completions", {"prompt": "a"}, [KeyError()], ("500", "internal_server_error")),
        ("/v1/responses", {"input": "a" * CONTEXT, "stream": True}, [], ("200", "context_length_exceeded")),
        (
            "/v1/completions",
            {"prompt": ["a", "b"], "stop": "b"},
            lambda request: [Output(request.prompt[-1:], "length")],
            ("200", "length,stop"),
        ),
    ],
)
def test_the_outcome_says_how_a_request_ended(pair, log, path, body, script, ending):
    pair.engine.script = script
    log.answer(pair, path, body)
    line = log.only_line()
    assert (line["route"], line["status"], line["outcome"]) == (path, *ending)


@pytest.mark.parametrize(("stream", "status"), [(False, "499"), (True, "200")])
def test_a_disconnect_is_logged_as_cancelled_with_the_tokens_so_far(server, log, stream, status):
    server.engine.script = [WORD, HANG]
    with closing(server.send("POST", "/v1/completions", {"prompt": "a", "stream": stream}, log.header)) as connection:
        assert server.engine.hanging.wait(PATIENCE)
        if stream:
            connection.getresponse().close()
    line = log.only_line()
    assert (line["status"], line["outcome"], line["completion_tokens"]) == (status, "cancelled", "3")


def test_a_body_that_breaks_off_is_logged_as_cancelled(server, log):
    server.send("POST", "/v1/completions", b"{", log.header | {"Content-Length": "100"}).close()
    line = log.only_line()
    assert (line["status"], line["outcome"]) == ("499", "cancelled")


@pytest.mark.parametrize("messages", [0, 1], ids=["in the body", "in the answer"])
def test_a_disconnect_that_serve_raises_from_receive_is_logged_as_cancelled(agent_codec, log, messages):
    def as_under_serve(app):
        async def wrapped(scope, receive, send):
            left = [receive] * messages

            async def receive_until_cancelled():
                if left:
                    return await left.pop()()
                raise TaskCancelledError

            await app(scope, receive_until_cancelled if scope["type"] == "http" else receive, send)

        return wrapped

    with serve(agent_codec, wrap=as_under_serve) as server:
        server.engine.script = [HANG]
        log.answer(server, "/v1/completions", b'{"prompt": "a"}')
    line = log.only_line()
    assert (line["status"], line["outcome"]) == ("499", "cancelled")


def test_a_clients_words_add_no_field_or_line_and_are_bounded(server, log):
    log.header["x-request-id"] += ' status=200\t"é\\' + "x" * 5000
    log.answer(server, "/a%0Aid=forged%20outcome=stop%E2%80%A8", {})
    line = log.only_line()
    assert [*line] == ["time", "id", "x_request_id", "route", "status", "outcome", "total"]
    assert (line["route"], line["status"]) == ("/a_id_forged_outcome_stop_", "404")
    assert re.fullmatch(r"[A-Za-z0-9_]{128}", line["x_request_id"])


def test_a_wrong_key_is_logged_and_a_get_is_not(agent_codec, log):
    with serve(agent_codec, Settings(model="m", model_name="my model"), ApiKey.find("k", None)) as server:
        log.answer(server, "/tokenize", {"prompt": "a"})
        log.header["x-api-key"] = "k"
        for path in ("/health", "/health/live", "/metrics", "/stats", "/v1/models", "/"):
            log.answer(server, path, None, "GET")
        log.answer(server, "/tokenize", {"prompt": "a"})
    endings = [(line.get("model"), line["status"], line["outcome"]) for line in log.lines()]
    assert endings == [(None, "401", "invalid_api_key"), ("my model", "200", "ok")]


def test_a_named_key_is_logged_by_its_name(agent_codec, log, tmp_path):
    first, second = "1" * 16, "2" * 16
    (file := tmp_path / "keys").write_text(f'"old"\nana: {first}\nBuild server: {second}\n')
    with serve(agent_codec, Settings(model="m"), ApiKey.find(None, str(file))) as server:
        for count, key in enumerate((first, second, "old", "ana"), 1):
            log.header["authorization"] = f"Bearer {key}"
            log.answer(server, "/tokenize", {"prompt": "a"})
            wait_until(lambda count=count: len(log.lines()) == count)
    endings = [(line.get("key_name"), line["status"]) for line in log.lines()]
    assert endings == [("ana", "200"), ("Build server", "200"), (None, "200"), (None, "401")]


def test_the_log_can_be_switched_off(agent_codec, log):
    with serve(agent_codec, Settings(model="m", log_requests=False)) as server:
        assert "ok" in log.answer(server, "/v1/completions", {"prompt": "a"})
    assert log.lines() == []
