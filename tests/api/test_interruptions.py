import asyncio
import threading
from contextlib import closing

import openai
import pytest

from ktray.api.app import create_app
from ktray.api.models import ServedModel
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import Output
from ktray.settings import Settings
from tests.api.server import CONTEXT, HANG, PATIENCE

WORD = Output(tuple(b"one two"))
DEATH = UnavailableError("stage 0 died")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[HANG], [WORD, HANG]], ids=["queued", "decoding"])
def test_a_disconnect_cancels_the_request_even_while_the_engine_is_silent(server, script, stream):
    server.engine.script = script
    with closing(server.send("POST", "/v1/completions", {"prompt": "a", "stream": stream})):
        assert server.engine.hanging.wait(PATIENCE)
        assert not server.engine.closed.is_set()
    assert server.engine.closed.wait(PATIENCE)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_cancels_the_request_before_the_answer_is_sent(server, stream):
    server.engine.script = [WORD, HANG]
    with closing(server.send("POST", "/v1/completions", {"prompt": "a", "stop": " ", "stream": stream})) as http:
        assert http.getresponse().status == 200
        assert server.engine.closed.is_set()


@pytest.mark.parametrize(("script", "stream"), [([DEATH], True), ([DEATH], False), ([WORD, DEATH], False)])
def test_an_engine_that_fails_before_anything_is_sent_gives_503(server, script, stream):
    server.engine.script = script
    status, answer = server.call("POST", "/v1/completions", {"prompt": "a", "stream": stream})
    assert (status, answer["error"]["message"]) == (503, "stage 0 died")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [([DEATH], "stage 0 died"), ([], "before it was finished"), ([KeyError()], "KeyError")],
)
def test_a_failure_in_mid_stream_is_an_error_event(server, ending, cause):
    server.engine.script = [WORD, *ending]
    stream = server.complete(prompt="a", stream=True)
    assert next(stream).choices[0].text == "one two"
    with pytest.raises(openai.APIError, match=cause):
        next(stream)


def test_a_request_that_the_engine_refuses_is_the_clients_fault(server):
    server.engine.script = [RequestError("the grammar is too complex")]
    status, answer = server.call("POST", "/v1/completions", {"prompt": "a"})
    assert (status, answer["error"]["message"]) == (400, "the grammar is too complex")


def test_when_one_choice_fails_the_others_are_cancelled(server):
    server.engine.script = lambda request: [HANG] if request.prompt == (97,) else [server.engine.hanging, DEATH]
    assert server.call("POST", "/v1/completions", {"prompt": ["a", "b"]})[0] == 503
    assert server.engine.open == 0


def test_a_fault_in_the_server_is_still_json(server):
    server.engine.script = [KeyError()]
    status, answer = server.call("POST", "/v1/completions", {"prompt": "a"})
    assert (status, answer["error"]["type"]) == (500, "server_error")


@pytest.mark.parametrize(("path", "lead"), [("/health", "model 'org/tiny' has failed: "), ("/stats", "")])
def test_an_unavailable_engine_shows_its_cause(server, path, lead):
    server.engine.failure = DEATH
    status, answer = server.call("GET", path)
    assert (status, answer["error"]["message"]) == (503, f"{lead}stage 0 died")


def test_every_request_notices_an_engine_that_has_gone_or_come_back(bare_server):
    for failure, status in [(None, 200), (DEATH, 503), (None, 200)]:
        bare_server.engine.failure = failure
        assert bare_server.call("POST", "/api/show", {})[0] == status
        assert bare_server.call("GET", "/v1/models")[1]["data"][0]["max_model_len"] == (None if failure else CONTEXT)


def test_other_requests_are_served_while_a_prompt_is_tokenised(server, monkeypatch):
    begun, may_end = threading.Event(), threading.Event()

    def slow_encode(*_):
        begun.set()
        assert may_end.wait(PATIENCE)
        return [1]

    monkeypatch.setattr(server.codec, "encode", slow_encode)
    with closing(server.send("POST", "/v1/completions", {"prompt": "long"})) as slow:
        assert begun.wait(PATIENCE)
        assert server.call("POST", "/v1/completions", {"prompt": [1]})[0] == 200
        may_end.set()
        assert slow.getresponse().status == 200


def test_cancelling_the_handler_as_ray_serve_does_cancels_the_request(server, caplog):
    caplog.set_level("INFO", "ktray.requests")
    server.engine.script = [WORD, HANG]
    app = create_app([ServedModel(server.engine, server.codec, Settings(model="m"))])
    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "query_string": b"", "headers": []}

    async def cancel_while_sending():
        inbox, sending = asyncio.Queue(), asyncio.Event()
        inbox.put_nowait({"type": "http.request", "body": b'{"prompt": "a", "stream": true}'})

        async def blocked_send(message):
            sending.set()
            await asyncio.Future()

        handler = asyncio.create_task(app(scope, inbox.get, blocked_send))
        await asyncio.wait_for(sending.wait(), PATIENCE)
        handler.cancel()
        with pytest.raises(asyncio.CancelledError):
            await handler
        assert server.engine.closed.is_set()

    asyncio.run(cancel_while_sending())
    assert "model=m status=200 outcome=cancelled prompt_tokens=1 cached_tokens=0 completion_tokens=7" in caplog.text
