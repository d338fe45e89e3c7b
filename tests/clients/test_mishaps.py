"""Heavy and clumsy clients, against real Granite behind `ktray serve` with its default options.

Run with -s for the figures. The limits on time hold on a machine that has nothing else to do.
"""

import asyncio
import contextlib
import json
from collections import Counter

import pytest

from ktray.api.uploads import MAX_HELD_BYTES, SILENCE_SECONDS
from ktray.settings import Settings
from tests.clients.load import MIB, post, run_watched
from tests.support.granite import GRANITE, granite_folder
from tests.support.server import Server

pytestmark = pytest.mark.slow

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
DEFAULTS = Settings(model=GRANITE)
HEALTH_SECONDS = 2
# A stream's tokens are gathered for up to a quarter of a second, and the clients share the server's cores.
PAUSE_SECONDS = DEFAULTS.max_stall + 1


@pytest.fixture(scope="module")
def granite():
    granite_folder()
    with Server(GRANITE, "--no-log-requests") as server:
        yield server.wait_until_ready()


def chat(text, **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def assert_unharmed(server, watch):
    assert watch.statuses == {200}
    assert watch.health < HEALTH_SECONDS
    assert watch.pause < PAUSE_SECONDS
    assert server.stats()["restarts"] == 0


def test_unfinished_uploads_are_bounded_in_bytes_and_time(granite):
    async def leave_unfinished():
        reader, writer = await asyncio.open_connection(*granite.url.removeprefix("http://").split(":"))
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {32 * MIB}\r\n\r\n".encode())
        for _ in range(31):
            writer.write(b" " * MIB)
            await writer.drain()
        return reader, writer

    async def scenario(session):
        connections = await asyncio.gather(*(leave_unfinished() for _ in range(30)))
        status, _, _ = await post(session, CHAT, chat("Hi", metadata={"padding": "a" * 20 * MIB}))
        async with asyncio.timeout(SILENCE_SECONDS + 15):
            refusals = [int((await reader.readline()).split()[1]) for reader, _ in connections]
        for _, writer in connections:
            writer.close()
        return status, Counter(refusals)

    (status, refusals), watch = run_watched(granite, "30 unfinished uploads", scenario)
    assert status == 200
    assert refusals.keys() == {408, 429}
    assert refusals[408] <= MAX_HELD_BYTES // (31 * MIB)
    assert watch.growth < 3 * MAX_HELD_BYTES  # Serve has copies of what is on its way
    assert_unharmed(granite, watch)


def test_a_large_schema_with_many_choices_holds_up_no_other_and_ends_with_its_client(granite):
    def schema_of(objects, first):
        def record(number):
            names = {f"p{number}_{index}": {"type": "string", "maxLength": 10 + index + number} for index in range(390)}
            return {"type": "object", "properties": names}

        schema = {"type": "object", "properties": {f"o{each}": record(each) for each in range(first, first + objects)}}
        return {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}}

    async def scenario(session):
        waits = []
        for turn, patience in enumerate((0.3, 1, 3)):
            large = asyncio.create_task(post(session, CHAT, chat("Hi", n=40, response_format=schema_of(10, turn))))
            await asyncio.sleep(patience)
            large.cancel()
            status, _, seconds = await post(session, CHAT, chat("Hi", guided_json={"maxProperties": turn + 1}))
            waits.append((status, seconds))
        return waits

    waits, watch = run_watched(granite, "a large schema with n=40", scenario)
    print("other schemas took", ", ".join(f"{seconds:.2f} s" for _, seconds in waits))
    assert all(status == 200 and seconds < 4 for status, seconds in waits)
    assert_unharmed(granite, watch)


def test_prompts_far_beyond_the_context_are_refused_at_once_and_hold_up_no_one(granite):
    digits, emoji = "1234567890" * 150_000, "🚀" * 2_000_000
    huge = [(CHAT, chat(digits)), (COMPLETIONS, {"prompt": emoji}), ("/v1/messages", chat(emoji))]
    huge = [(path, json.dumps(body, ensure_ascii=False).encode()) for path, body in huge]
    usual = chat("Hi", metadata={"padding": "a" * 40_000})

    async def scenario(session):
        await post(session, CHAT, usual)  # so that its prompt is cached
        _, _, alone = await post(session, CHAT, usual)
        refusals = asyncio.gather(*(post(session, *each) for each in huge))
        await asyncio.sleep(0.2)
        return alone, await post(session, CHAT, usual), await refusals

    (alone, (status, _, seconds), refusals), watch = run_watched(granite, "prompts far beyond the context", scenario)
    print(f"a chat of 40 KB took {seconds:.2f} s ({alone:.2f} s alone)")
    print(f"the last refusal took {max(each[2] for each in refusals):.2f} s")
    assert (status, seconds < alone + 2) == (200, True)
    for status, body, seconds in refusals:
        assert (status, seconds < 4) == (400, True)
        assert b"context_length_exceeded" in body or b"prompt is too long" in body
    assert watch.growth < 200 * MIB
    assert_unharmed(granite, watch)


@pytest.mark.parametrize("stream", [False, True])
def test_400_requests_at_once_are_served_or_get_429(granite, stream):
    async def scenario(session):
        bodies = (
            {"prompt": f"{number} is", "max_tokens": 8, "ignore_eos": True, "stream": stream} for number in range(400)
        )
        return await asyncio.gather(*(post(session, COMPLETIONS, body) for body in bodies))

    answers, watch = run_watched(granite, f"400 requests at once, stream={stream}", scenario)
    statuses = Counter(status for status, _, _ in answers)
    print(dict(statuses), f"the last 429 took {max((each[2] for each in answers if each[0] == 429), default=0):.2f} s")
    assert statuses.keys() == {200, 429}
    capacity = DEFAULTS.max_batch_size + DEFAULTS.max_queue
    assert capacity - 1 <= statuses[200] <= capacity + 2 * DEFAULTS.max_batch_size  # some end while others arrive
    assert_unharmed(granite, watch)


@pytest.mark.parametrize("stream", [False, True])
def test_128_choices_with_biases_and_logprobs_hold_up_no_one(granite, stream):
    biases = {str(token): 0.5 for token in range(1000, 5096)}
    body = chat("Hi", n=128, max_tokens=8, ignore_eos=True, logit_bias=biases, top_logprobs=20, stream=stream)

    async def scenario(session):
        return await post(session, CHAT, body)

    (status, text, seconds), watch = run_watched(granite, f"n=128, stream={stream}", scenario)
    print(f"it took {seconds:.1f} s")
    assert (status, text.count(b'"finish_reason":"length"'), text.count(b'"top_logprobs"')) == (200, 128, 128 * 8)
    assert_unharmed(granite, watch)


def test_many_disconnects_at_any_moment_count_as_that_and_hold_up_no_one(granite):
    async def leave(session, number):
        body = {"prompt": "Once", "max_tokens": 4000, "ignore_eos": True, "stream": number % 2 == 0}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(number / 20, 5)):  # one after another, and then a hundred at once
                await post(session, COMPLETIONS, body)

    async def scenario(session):
        await asyncio.gather(*(leave(session, number) for number in range(200)))
        return await post(session, COMPLETIONS, {"prompt": "Once", "max_tokens": 1})

    (status, _, _), watch = run_watched(granite, "200 disconnects", scenario)
    counted = {each.labels["status"] for each in granite.samples() if each.name == "ktray:http_requests_total"}
    assert (status, "499" in counted, [each for each in counted if each.startswith("5")]) == (200, True, [])
    assert granite.metric("resumed_requests_total") == 0
    assert_unharmed(granite, watch)
