from contextlib import closing

import pytest

from ktray.api.access import ApiKey
from ktray.messages.generation import Output, Request, Sampling
from tests.api.server import CONTEXT, VOCAB, grouped, serve
from tests.chat.files import BOS, EOS

HELLO = [{"role": "user", "content": "hi"}]
HELLO_TOKENS = (BOS, *b"[user]hi[assistant]")


def sent(server, **fields):
    """What the engine is asked for a completion with these fields."""
    status, body = server.call("POST", "/v1/completions", {"prompt": "ab", **fields})
    assert status == 200, body
    return server.engine.request


def test_a_chat_is_answered_with_the_stop_token_counted_but_not_shown(server):
    server.engine.script = [Output(tuple(b"Yes")), Output(tuple(b".!"), "stop")]
    answer = server.client.chat.completions.create(model="anything", messages=HELLO, seed=5)
    (choice,) = answer.choices
    assert (answer.object, answer.model) == ("chat.completion", "org/tiny")
    assert (choice.message.role, choice.message.content, choice.finish_reason) == (
        "assistant",
        "Yes.",
        "stop",
    )
    counts = {"prompt_tokens": 20, "completion_tokens": 5, "total_tokens": 25}
    assert answer.usage.to_dict() == counts | {
        "prompt_tokens_details": {"cached_tokens": 0},
        "completion_tokens_details": {"reasoning_tokens": 0},
    }
    assert server.engine.request == Request(HELLO_TOKENS, CONTEXT - 20, Sampling(1.0, seed=5), frozenset({EOS}))


def test_the_client_assembles_a_streamed_chat(server):
    server.engine.script = grouped([*"é文".encode(), EOS], 1, "stop")
    with server.client.chat.completions.stream(model="m", messages=HELLO) as stream:
        answer = stream.get_final_completion()
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "é文", "stop")
    assert answer.usage is None


def test_text_parts_and_every_role_reach_the_template(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [
        {"role": "developer", "content": "s"},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "user", "content": parts},
    ]
    server.client.chat.completions.create(model="m", messages=messages)
    assert server.engine.request.prompt == (BOS, *b"[system]s[assistant][user]a\nb[assistant]")


@pytest.mark.parametrize("size", [1, 2, 3, 100])
@pytest.mark.parametrize(
    ("stop", "text", "reason", "count"),
    [
        (None, "a🚀\u2028文END!E", "length", 16),
        ("文EN", "a🚀\u2028", "stop", 13),
        (["Ex", "END?"], "a🚀\u2028文END!E", "length", 16),
        ("a", "", "stop", 1),
        ("!E", "a🚀\u2028文END", "stop", 16),
    ],
)
def test_streamed_and_whole_answers_agree_however_tokens_are_grouped(server, size, stop, text, reason, count):
    tokens = list("a🚀\u2028文END!E".encode())
    server.engine.script = grouped(tokens, size, "length")
    fields = {"prompt": "p", "stop": stop, "extra_body": {"return_token_ids": True}}

    whole = server.complete(**fields)
    (choice,) = whole.choices
    assert (choice.text, choice.finish_reason, choice.token_ids) == (text, reason, tokens[:count])
    assert whole.usage.completion_tokens == count

    *chunks, last = server.complete(**fields, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == text
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [reason]
    assert [choice.token_ids for choice in choices] == [
        list(output.tokens) for output in grouped(tokens[:count], size, reason)
    ]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {chunk.id for chunk in chunks} == {last.id}


def test_a_stream_skips_outputs_without_text_and_ends_with_done(server):
    server.engine.script = grouped(list("文".encode()), 1, "length")
    with closing(server.send("POST", "/v1/completions", {"prompt": "p", "stream": True})) as connection:
        response = connection.getresponse()
        assert response.getheader("content-type") == "text/event-stream"
        assert response.read().split(b"\n\n")[1:] == [b"data: [DONE]", b""]


@pytest.mark.parametrize("prompt", ["ab", ["ab"], [97, 98], [[97, 98]]])
def test_a_prompt_is_text_or_token_ids_alone_or_in_a_list(server, prompt):
    assert sent(server, prompt=prompt).prompt == (97, 98)


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, 16),
        ({"max_tokens": 3}, 3),
        ({"max_tokens": 3, "max_completion_tokens": 4}, 4),
        ({"max_tokens": 10**30}, CONTEXT - 2),
        ({"prompt": [1] * (CONTEXT - 1)}, 1),
    ],
)
def test_max_tokens_is_clamped_to_the_room_left(server, fields, max_tokens):
    assert sent(server, **fields).max_tokens == max_tokens


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({"temperature": 0.5, "top_k": 7, "top_p": 0.9}, Sampling(0.5, 7, 0.9)),
        ({"top_k": -1}, Sampling(1.0)),
        ({"top_k": VOCAB}, Sampling(1.0)),
        ({"top_k": 10**30}, Sampling(1.0)),
        ({"temperature": 0}, Sampling()),
        ({"temperature": 1e-300}, Sampling()),
        ({"top_p": 0}, Sampling()),
        ({"seed": -2}, Sampling(1.0, seed=2**64 - 2)),
        ({"seed": 2**200 + 3}, Sampling(1.0, seed=3)),
    ],
)
def test_sampling_reaches_the_engine_in_its_range(server, fields, sampling):
    assert sent(server, **{"seed": 0} | fields).sampling == sampling


def test_half_a_surrogate_pair_is_mended_wherever_it_stands(server):
    request = sent(server, prompt="cut \ud83d", stop="\udc00", cache_salt="\ud800", **{"\ud800": 1})
    assert (request.prompt, request.cache_salt) == (tuple("cut \ufffd".encode()), "\ufffd")


def test_an_absent_seed_is_random(server):
    assert sent(server).sampling.seed != sent(server).sampling.seed


def test_ignore_eos_leaves_no_stop_token(server):
    assert sent(server, ignore_eos=True).stop_tokens == frozenset()


def test_null_unknown_and_harmless_fields_change_nothing(server):
    nulls = dict.fromkeys(["temperature", "top_p", "top_k", "stop", "max_tokens", "stream", "stream_options", "n"])
    harmless = {"tools": [], "logprobs": False, "presence_penalty": 0.0, "response_format": {"type": "text"}}
    assert sent(server, seed=1, colour="red", **nulls, **harmless) == sent(server, seed=1)


def test_a_model_without_a_tokenizer_answers_token_ids_and_refuses_text(bare_server):
    assert bare_server.complete(prompt=[1, 2]).choices[0].text == "111 107 "
    for path, body, param in [
        ("/v1/completions", {"prompt": "a"}, "prompt"),
        ("/v1/completions", {"prompt": [1], "stop": "a"}, "stop"),
        ("/v1/completions", {"prompt": [1], "guided_regex": "a"}, "guided_regex"),
        ("/v1/chat/completions", {"messages": HELLO}, "messages"),
    ]:
        status, answer = bare_server.call("POST", path, body)
        assert (status, answer["error"]["param"]) == (400, param)
        assert "need a tokenizer" in answer["error"]["message"]


def test_the_model_is_listed_with_its_context_length(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("org/tiny", CONTEXT)
    assert server.client.models.retrieve("org/tiny") == server.client.models.retrieve("other") == model


def test_health_and_stats_report_the_engine(server):
    report = {"status": "ok", "replicas": 1, "cause": None, "progress": {}}
    assert server.call("GET", "/health") == (200, {"status": "ok", "models": {"org/tiny": report}})
    before = server.call("GET", "/stats")[1]["served"]
    server.engine.script = [Output(tuple(b"ok"), "length", cached_tokens=16)]
    server.complete(prompt="x" * 20)
    status, stats = server.call("GET", "/stats")
    served = {name: count - before[name] for name, count in stats.pop("served").items()}
    assert (status, stats) == (200, {"running": 3, "device": "cpu"})
    assert served == {"requests": 1, "prompt_tokens": 20, "cached_tokens": 16, "completion_tokens": 2}


def test_the_salt_reaches_the_engine_and_its_cached_tokens_the_client(server):
    server.engine.script = [Output(tuple(b"ok"), "length", cached_tokens=16)]
    answer = server.complete(prompt="x" * 20, extra_body={"cache_salt": "tenant\n\u00e9"})
    assert (server.engine.request.cache_salt, answer.usage.prompt_tokens_details.cached_tokens) == (
        "tenant\n\u00e9",
        16,
    )


def test_the_name_of_the_api_key_reaches_the_engine_and_no_field_can_set_it(server, tmp_path):
    one, two = "1" * 16, "2" * 16
    (file := tmp_path / "keys").write_text(f"ana: {one}\nbo: {two}\n")
    with serve(server.codec, key=ApiKey.find(None, str(file))) as named:
        for path, key in [("/v1/completions", one), ("/api/generate", two)]:
            named.call("POST", path, {"prompt": "a", "stream": False, "key_name": "eve"}, {"x-api-key": key})
        assert [request.key_name for request in named.engine.requests] == ["ana", "bo"]
    assert sent(server, key_name="bo").key_name == ""


@pytest.mark.parametrize("salt", [7, ["a"], "x" * 1025])
def test_a_salt_that_is_no_short_string_is_refused(server, salt):
    status, body = server.call("POST", "/v1/completions", {"prompt": "x", "cache_salt": salt})
    assert (status, body["error"]["param"]) == (400, "cache_salt")
