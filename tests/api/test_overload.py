"""Unfinished uploads, huge prompts, many choices and bursts. `tests/clients` has them at their full size."""

import asyncio
import json
import socket
import threading
from contextlib import ExitStack, closing
from http.client import HTTPResponse

import pytest

from ktray.api import bursts, uploads
from ktray.api.bursts import PaceBursts
from ktray.messages.generation import Output
from ktray.settings import Settings
from tests.api.samples import ASK
from tests.api.server import HANG, PATIENCE, serve
from tests.support.server import wait_until

COMPLETIONS, KIB = "/v1/completions", 1 << 10


def begin_upload(server, size):
    """The connection, and the last byte of its body, which is not sent."""
    body = json.dumps({"prompt": "a", "padding": " " * size}).encode()
    client = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
    client.sendall(body[:-1])
    return client, body[-1:]


def answer_on(client):
    with closing(client), closing(HTTPResponse(client)) as response:
        response.begin()
        return response.status, json.load(response)


@pytest.mark.parametrize("limit", ["SILENCE_SECONDS", "UPLOAD_SECONDS"])
def test_an_upload_that_takes_too_long_gets_408(server, monkeypatch, limit):
    monkeypatch.setattr(uploads, limit, 0.05)
    status, answer = answer_on(begin_upload(server, 10)[0])
    assert (status, answer["error"]["code"]) == (408, "request_timeout")


def test_a_silent_upload_makes_way_for_a_live_one_and_gives_its_bytes_back(server, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 150 * KIB)
    for _ in range(3):
        silent, _ = begin_upload(server, 100 * KIB)
        assert server.call("POST", COMPLETIONS, {"prompt": "a"})[0] == 200  # by now the server has read the upload
        live, rest = begin_upload(server, 100 * KIB)
        status, answer = answer_on(silent)
        assert (status, answer["error"]["code"]) == (429, "rate_limit_exceeded")
        live.sendall(rest)
        assert answer_on(live)[0] == 200


def test_bodies_that_wait_for_the_tokenizer_keep_large_ones_out_but_no_small_one(server, monkeypatch):
    begun, may_end = threading.Event(), threading.Event()

    def slow_encode(*_):
        begun.set()
        assert may_end.wait(PATIENCE)
        return [1]

    monkeypatch.setattr(server.codec, "encode", slow_encode)
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 2100 * KIB)
    with closing(server.send("POST", COMPLETIONS, {"prompt": "a" * 2090 * KIB})) as slow:
        assert begun.wait(PATIENCE)
        statuses = [
            server.call("POST", COMPLETIONS, {"prompt": [1], "padding": " " * size * KIB})[0] for size in (40, 99)
        ]
        may_end.set()
        assert (statuses, slow.getresponse().status) == ([200, 429], 200)


def test_a_prompt_far_beyond_the_context_is_refused_in_each_protocols_words_without_a_full_count(server):
    text = "🚀" * 400_000
    messages = {"messages": [{"role": "user", "content": text}]}
    for path, body, words in [
        (COMPLETIONS, {"prompt": text}, "the prompt has at least"),
        ("/v1/chat/completions", messages, "context_length_exceeded"),
        ("/v1/responses", {"input": text}, "context_length_exceeded"),
        ("/v1/messages", messages, "prompt is too long"),
        ("/api/chat", messages, "exceeds the context length (at least"),
    ]:
        status, answer = server.call("POST", path, body)
        assert (status, words in str(answer), "1600000" in str(answer)) == (400, True, False), answer


def test_counting_goes_beyond_the_context_but_not_without_end(server):
    status, answer = server.call("POST", "/tokenize", {"prompt": "7" * 50_000})
    assert (status, len(answer["tokens"]) >= 50_000 / 3) == (200, True)
    digits = "7" * 1_500_000
    chat = {"messages": [{"role": "user", "content": digits}]}
    for path, body in [("/tokenize", {"prompt": digits}), ("/v1/messages/count_tokens", chat)]:
        status, answer = server.call("POST", path, body)
        assert status == 413
        assert "at least" in answer["error"]["message"]
        assert "at most 262144 are counted" in answer["error"]["message"]


def test_a_panic_in_a_rust_library_is_a_plain_500(server, monkeypatch):
    class PanicException(BaseException):
        """As PyO3 raises it."""

    def panic(*_):
        raise PanicException("called `Result::unwrap()` on an `Err` value")

    monkeypatch.setattr(server.codec, "prepare_chat", panic)
    status, answer = server.call("POST", "/v1/messages", {"messages": ASK})
    assert (status, answer["error"]["type"], "unwrap" in str(answer)) == (500, "api_error", False)


def test_the_engine_gets_a_few_batches_of_one_requests_choices_so_that_others_can_join(server):
    with serve(server.codec, Settings(model="m", max_batch_size=2)) as small, ExitStack() as connections:
        small.engine.script = [HANG]
        connections.enter_context(closing(small.send("POST", COMPLETIONS, {"prompt": "a", "n": 40})))
        wait_until(lambda: small.engine.open == 4)
        small.engine.script = [Output(tuple(b"ok"), "length")]
        assert len(small.complete(prompt="b", n=9).choices) == 9
        connections.close()
        wait_until(lambda: not small.engine.open)
        assert [request.prompt for request in small.engine.requests] == [(97,)] * 4 + [(98,)] * 9


def test_a_burst_of_posts_or_disconnects_goes_on_only_as_the_router_answers(monkeypatch):
    monkeypatch.setattr(bursts, "_PATIENCE_SECONDS", PATIENCE)
    seen, answers = [], asyncio.Semaphore(0)

    async def router(scope, receive, send):
        seen.append(scope["path"])
        if scope["path"] == "/health/live":
            await answers.acquire()
        elif scope["path"] == "/long":
            seen.append((await receive())["type"])

    async def settled(name):
        for _ in range(100):
            await asyncio.sleep(0)
        return seen.count(name)

    async def after_each_answer(name):
        counts = [await settled(name)]
        while counts[-1] < 20:
            answers.release()
            counts.append(await settled(name))
        return counts

    async def scenario():
        proxy, inbox = PaceBursts(router), asyncio.Queue()
        for _ in range(20):
            await proxy({"method": "POST", "path": "/quick"}, inbox.get, None)
        assert "/health/live" not in seen
        burst = asyncio.gather(*(proxy({"method": "POST", "path": "/long"}, inbox.get, None) for _ in range(20)))
        assert await settled("/long") == 8
        await proxy({"method": "GET", "path": "/health"}, inbox.get, None)
        assert await after_each_answer("/long") == [8, 16, 20]
        for _ in range(20):
            inbox.put_nowait({"type": "http.disconnect"})
        assert await after_each_answer("http.disconnect") == [4, 12, 20]
        await burst

    asyncio.run(scenario())
