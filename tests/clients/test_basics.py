"""Real Granite, from `ktray serve` to the `openai` client."""

import http.client
import json
import time

import openai
import pytest

from tests.clients.conftest import CONTEXT
from tests.support.granite import GRANITE
from tests.support.server import get_json, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


def test_chat_gives_a_sensible_answer_streamed_or_not(server):
    ask = {"model": GRANITE, "messages": QUESTION, "temperature": 0}
    answer = server.client.chat.completions.create(**ask)
    assert "Paris" in answer.choices[0].message.content
    assert answer.choices[0].finish_reason == "stop"
    *chunks, last = server.client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.choices[0].message.content
    assert last.usage.total_tokens == answer.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == (answer.usage.prompt_tokens - 1) // 16 * 16


def test_a_second_turn_reuses_the_first_with_its_answer_unless_its_salt_differs(server):
    def ask(messages, salt):
        options = {"temperature": 0, "max_tokens": 20, "extra_body": {"cache_salt": salt}}
        return server.client.chat.completions.create(model=GRANITE, messages=messages, **options)

    messages = [{"role": "user", "content": "Count from one to thirty in words."}]
    first = ask(messages, "a")
    messages += [first.choices[0].message.to_dict(), {"role": "user", "content": "Go on."}]
    cached, cold = ask(messages, "a"), ask(messages, "b")
    counts = [each.usage.prompt_tokens_details.cached_tokens for each in (first, cached, cold)]
    assert counts == [0, (first.usage.total_tokens - 1) // 16 * 16, 0]
    assert cached.choices == cold.choices


def test_a_completion_ends_at_its_stop_string(server):
    answer = server.client.completions.create(model=GRANITE, prompt="1, 2, 3, 4,", temperature=0, stop=" 7")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (" 5, 6,", "stop")


def test_a_seed_repeats_and_another_differs(server):
    def story(seed):
        answer = server.client.completions.create(model=GRANITE, prompt="Once", top_p=0.95, seed=seed, max_tokens=12)
        return answer.choices[0].text

    assert story(1) == story(1) != story(2)


def test_models_and_health(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(GRANITE, CONTEXT)]
    assert get_json(f"{server.url}/health")[0] == 200


def test_a_prompt_that_is_too_long_is_refused_with_both_lengths(server):
    with pytest.raises(openai.BadRequestError, match=f"{CONTEXT}") as refusal:
        server.client.completions.create(model=GRANITE, prompt=[5] * 5000)
    assert refusal.value.code == "context_length_exceeded"
    assert "5000" in refusal.value.message
    assert server.client.completions.create(model=GRANITE, prompt="Hi", max_tokens=1).usage.completion_tokens == 1


def begin(server, **body):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps({"ignore_eos": True} | body))
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_cancels_the_request(server, stream):
    server.wait_until_idle()
    before = server.stats()["decode_tokens"]
    connection = begin(server, prompt="Once", max_tokens=4000, stream=stream)
    wait_until(lambda: server.stats()["decode_tokens"] > before + 2)
    connection.close()
    server.wait_until_idle()
    assert server.stats()["decode_tokens"] < before + 3000


@pytest.mark.parametrize("stream", [pytest.param(True, marks=pytest.mark.slow), False])
def test_a_disconnect_frees_prompts_that_are_queued_or_half_computed(server, stream):
    """Nine of them do not fit the pool at once. What was computed stays cached, and shows how far they came."""
    server.wait_until_idle()
    before = server.stats()["cache"]["on_device"]
    connection = begin(server, prompt=[[100 + 10 * stream + i] * 4000 for i in range(9)], stream=stream)
    wait_until(lambda: (stats := server.stats())["running"] and stats["waiting"])
    connection.close()
    server.wait_until_idle()
    assert 16 * (server.stats()["cache"]["on_device"] - before) < 4000


def test_a_disconnect_does_not_cancel_the_engines_own_calls(server):
    """Ray cancels all that a request's task has called, and a guide is opened and closed by calls to a stage."""
    for turn in range(12):
        fields = {"response_format": {"type": "json_object"}, "presence_penalty": 0.1, "n": 4}
        connection = begin(server, prompt="Once", max_tokens=4000, stream=True, **fields)
        wait_until(lambda: server.stats()["running"])
        time.sleep(0.03 * turn)
        connection.close()
        server.wait_until_idle()
    assert server.stats()["restarts"] == 0
