"""A full tool round trip in each protocol, and enforced formats."""

import json

import jsonschema
import pytest

from tests.api.samples import CITY

FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = '{"city": "Oslo", "temperature": "17 C", "sky": "rain"}'
LIMIT = 48


def with_chat(server, stream):
    def ask(messages):
        fields = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": LIMIT}
        fields["tools"] = [{"type": "function", "function": FUNCTION}]
        if not stream:
            return server.client.chat.completions.create(**fields).choices[0].message
        with server.client.chat.completions.stream(**fields) as events:
            return events.until_done().current_completion_snapshot.choices[0].message

    (call,) = (message := ask(ASK)).tool_calls
    answer = ask([*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}])
    return call.function.name, json.loads(call.function.arguments), answer.content


def with_responses(server, stream):
    def ask(items):
        fields = {"model": "m", "input": items, "temperature": 0, "max_output_tokens": LIMIT}
        answer = server.client.responses.create(**fields, tools=[{"type": "function", **FUNCTION}], stream=stream)
        return [*answer][-1].response if stream else answer

    (call,) = ask(ASK).output
    answer = ask([*ASK, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    return call.name, json.loads(call.arguments), answer.output_text


def with_anthropic(server, stream):
    def ask(messages):
        fields = {"model": "m", "messages": messages, "max_tokens": LIMIT, "extra_body": {"temperature": 0}}
        fields["tools"] = [{"name": FUNCTION["name"], "description": FUNCTION["description"], "input_schema": CITY}]
        if not stream:
            return server.anthropic.messages.create(**fields).content
        with server.anthropic.messages.stream(**fields) as events:
            return events.get_final_message().content

    (call,) = ask(ASK)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    (answer,) = ask([*ASK, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}])
    return call.name, call.input, answer.text


def with_ollama(server, stream):
    def ask(messages):
        tools, options = [{"type": "function", "function": FUNCTION}], {"temperature": 0, "num_predict": LIMIT}
        answer = server.ollama.chat("m", messages, tools=tools, options=options, stream=stream)
        return [line.message for line in (answer if stream else [answer])]

    (call,) = [call for message in ask(ASK) for call in message.tool_calls or []]
    answer = ask([*ASK, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": RESULT}])
    return call.function.name, call.function.arguments, "".join(message.content for message in answer)


@pytest.mark.parametrize("stream", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("round_trip", [with_chat, with_responses, with_anthropic, with_ollama])
def test_the_model_calls_a_tool_and_answers_from_its_result(server, round_trip, stream):
    name, arguments, answer = round_trip(server, stream)
    assert (name, arguments) == ("get_weather", {"city": "Oslo"})
    assert "17" in answer


def test_a_named_tool_is_called_even_when_nothing_asks_for_it(server):
    dice = {
        "type": "object",
        "properties": {"sides": {"enum": [6, 20]}},
        "required": ["sides"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": each} for each in (FUNCTION, {"name": "roll", "parameters": dice})]
    choice = {"type": "function", "function": {"name": "roll"}}
    (answer,) = server.client.chat.completions.create(
        model="m", messages=ASK, tools=tools, tool_choice=choice, seed=1
    ).choices
    assert (answer.finish_reason, {call.function.name for call in answer.message.tool_calls}) == (
        "tool_calls",
        {"roll"},
    )
    jsonschema.validate(json.loads(answer.message.tool_calls[0].function.arguments), dice)


def test_every_choice_follows_the_schema(server):
    schema = {
        "type": "object",
        "properties": {"sky": {"enum": ["sun", "rain"]}, "degrees": {"type": "integer", "minimum": -9, "maximum": 30}},
        "required": ["sky", "degrees"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "weather", "schema": schema}}
    answer = server.client.chat.completions.create(model="m", messages=ASK, response_format=wanted, n=4, seed=1)
    assert [choice.finish_reason for choice in answer.choices] == ["stop"] * 4
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
