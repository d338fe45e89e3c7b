"""OpenAI's chat completions, through its own client."""

import json
import logging

import openai
import pytest

from ktray.api import endpoint, errors
from ktray.messages.generation import Logprobs, Output, Steering
from tests.api.samples import ARGUMENTS, ASK, CITY, FED_BACK, PREAMBLE, THOUGHT, TURN, WEATHER
from tests.api.server import HANG

TOOLS = [{"type": "function", "function": WEATHER}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def create(server, messages=ASK, **fields):
    return server.client.chat.completions.create(model="m", messages=messages, **fields)


def assembled(server, **fields):
    with server.client.chat.completions.stream(model="m", messages=ASK, **fields) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize("ask", [create, assembled])
def test_reasoning_and_parallel_calls_come_back_and_are_fed_back(agent, ask, size):
    agent.says(TURN, size)
    (choice,) = ask(agent, tools=TOOLS).choices
    message, calls = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content, choice.finish_reason) == (THOUGHT, PREAMBLE, "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == [
        ("weather", each) for each in ARGUMENTS
    ]
    assert json.dumps(CITY) in agent.prompt

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(calls, ["wet", "dry"], strict=True)
    ]
    create(agent, [*ASK, message, *reversed(results)], tools=TOOLS)
    assert agent.prompt.endswith(FED_BACK)


def test_a_stream_names_each_call_once_and_finishes_once(agent):
    agent.says(TURN)
    *chunks, last = create(agent, tools=TOOLS, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    calls = [call for choice in choices for call in choice.delta.tool_calls or []]
    assert [(call.index, call.function.name) for call in calls if call.id or call.function.name] == [
        (0, "weather"),
        (1, "weather"),
    ]
    assert [json.loads(call.function.arguments) for call in calls] == ARGUMENTS
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    assert last.usage.completion_tokens_details.reasoning_tokens == len(f"<think>\n{THOUGHT}".encode())


def test_wherever_the_limit_falls_a_stream_joins_to_the_whole_answer(agent):
    tokens = TURN.encode()
    for limit in range(1, len(tokens), 3):
        agent.engine.script = [
            *(Output((token,)) for token in tokens[: limit - 1]),
            Output((tokens[limit - 1],), "length"),
        ]
        (choice,) = create(agent, tools=TOOLS).choices
        deltas = [chunk.choices[0].delta.to_dict() for chunk in create(agent, tools=TOOLS, stream=True)]
        whole = choice.message.to_dict()
        for name in ("reasoning_content", "content"):
            assert "".join(delta.get(name, "") for delta in deltas) == (whole.get(name) or "")
        streamed, once = (
            [call["function"]["arguments"] for d in each for call in d.get("tool_calls", [])]
            for each in (deltas, [whole])
        )
        assert (streamed, choice.finish_reason) == (once, "length")
        assert [*map(json.loads, once)] == ARGUMENTS[: len(once)]
        assert "\ufffd" not in str(whole)


def test_only_the_allowed_tools_are_offered(agent):
    tools = [*TOOLS, {"type": "function", "function": {"name": "launch"}}]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    create(agent, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert "city" in agent.engine.request.steering.grammar
    assert "launch" not in agent.prompt


def test_an_unstreamed_answer_holds_only_so_many_logprobs(server, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_LOGPROBS", 3)
    server.engine.script = [*[Output((97,), logprobs=(Logprobs(-1.0, ((97, -1.0),)),))] * 2, HANG]
    with pytest.raises(openai.BadRequestError, match="stream them"):
        create(server, logprobs=True, top_logprobs=1)
    assert server.engine.closed.is_set()


def test_n_choices_have_their_own_seeds_and_count_the_prompt_once(server):
    server.engine.script = lambda request: [Output((65 + len(server.engine.requests),)), Output((33,), "length")]
    answer = create(server, n=3, seed=4)
    assert [(choice.index, choice.message.content) for choice in answer.choices] == [(0, "B!"), (1, "C!"), (2, "D!")]
    seeds = [request.sampling.seed for request in server.engine.requests]
    assert (seeds[0], len({*seeds})) == (4, 3)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(server.engine.request.prompt), 6)

    texts, endings = ["", ""], []
    for chunk in create(server, n=2, stream=True):
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content
        endings += [choice.index] * bool(choice.finish_reason)
    assert (texts, sorted(endings)) == (["E!", "F!"], [0, 1])


def test_penalties_and_bias_reach_the_engine(server):
    others = {"min_p": 0.1, "repetition_penalty": 1.2}
    create(server, presence_penalty=0.5, frequency_penalty=-1, logit_bias={"7": -100}, extra_body=others)
    assert server.engine.request.steering == Steering(((7, -100),), 1.2, 0.5, -1, 0.1)


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs_have_the_bytes_of_tokens_that_are_no_whole_character(server, stream):
    first, second = "é".encode()
    server.engine.script = [
        Output((first,), logprobs=(Logprobs(-1.0, ((97, -0.5),)),)),
        Output((second,), "length", logprobs=(Logprobs(-2.0, ((second, -2.0),)),)),
    ]
    answer = create(server, logprobs=True, top_logprobs=1, stream=stream)
    entries = [entry for chunk in (answer if stream else [answer]) for entry in chunk.choices[0].logprobs.content]
    assert [(e.token, e.bytes, e.logprob) for e in entries] == [
        ("bytes:\\xc3", [first], -1),
        ("bytes:\\xa9", [second], -2),
    ]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("a", -0.5)]
    assert server.engine.request.logprobs == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
    ],
)
def test_a_grammar_is_enforced_after_reasoning_and_keeps_the_end_tokens(agent, fields):
    create(agent, **fields, extra_body={"ignore_eos": True})
    request = agent.engine.request
    assert request.steering.grammar
    assert ("city" in request.steering.grammar) == ("city" in str(fields) or "tools" in fields)
    assert (request.steering.in_reasoning, request.stop_tokens) == (True, agent.codec.end_tokens)


@pytest.mark.parametrize(
    ("fields", "ending", "budget"),
    [
        ({}, "[assistant]", None),
        ({"reasoning_effort": "none"}, "<think></think>", None),
        ({"reasoning_effort": "medium"}, "<think>\n", 8192),
        ({"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}, "<think></think>", None),
    ],
)
def test_reasoning_has_a_switch_and_a_budget(agent, fields, ending, budget):
    create(agent, **fields)
    assert agent.prompt.endswith(ending)
    assert agent.engine.request.steering.reasoning_budget == budget


def test_template_variables_reach_the_template(agent):
    create(agent, extra_body={"chat_template_kwargs": {"house": "style"}})
    assert "[style]" in agent.prompt


def test_only_an_image_that_the_user_has_just_sent_is_refused(agent):
    shown = {"role": "user", "content": [{"type": "text", "text": "See"}, IMAGE]}
    with pytest.raises(openai.BadRequestError, match=r"messages\[1\].content: image_url is not supported"):
        create(agent, [*ASK, shown, {"role": "system", "content": "Be brief."}])
    result = {"role": "tool", "content": [IMAGE]}
    for messages in (
        [shown, *ASK],
        [shown, {"role": "assistant", "content": "No."}, *ASK],
        [*ASK, result],
        [*ASK, result, shown],
    ):
        create(agent, messages)
        assert "[image_url omitted: this model reads only text]" in agent.prompt
        assert "AAAA" not in agent.prompt


def test_unknown_fields_and_hosted_tools_are_logged_once_as_text_and_prompts_never(agent, caplog, monkeypatch):
    monkeypatch.setattr(errors, "_warned", set())
    with caplog.at_level(logging.DEBUG, "ktray"):
        for _ in range(2):
            create(agent, tools=[{"type": "crystal_ball"}], extra_body={"tint\nERROR": "secret"})
    own = [(record.name, record.getMessage()) for record in caplog.records if record.name.startswith("ktray")]
    assert not [text for _, text in own if "secret" in text or ASK[0]["content"] in text]
    assert [text for name, text in own if name != "ktray.requests"] == [
        "/v1/chat/completions ignores the field 'tint\\nERROR'",
        "tools of type 'crystal_ball' are skipped, since ktray only has those that the client describes",
    ]
