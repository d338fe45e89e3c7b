"""Anthropic's messages, through its own client."""

import re

import anthropic
import pytest
from anthropic.types import Message

from ktray.errors import UnavailableError
from ktray.messages.generation import Output
from tests.api.samples import AGENT_CONTEXT, ARGUMENTS, ASK, CITY, FED_BACK, PREAMBLE, THOUGHT, TURN

TOOLS = [{"name": "weather", "description": "Today's weather.", "input_schema": CITY}]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def create(server, messages=ASK, **fields):
    message = server.anthropic.messages.create(model="claude", max_tokens=500, messages=messages, **fields)
    return Message.model_validate(message.to_dict())


def streamed(server, **fields):
    with server.anthropic.messages.stream(model="claude", max_tokens=500, messages=ASK, **fields) as stream:
        return stream.get_final_message()


each_way = pytest.mark.parametrize("ask", [create, streamed])


@pytest.mark.parametrize("size", [1, 1000])
@each_way
def test_thinking_and_tool_use_are_blocks_that_can_be_sent_back(agent, ask, size):
    agent.says(TURN, size)
    message = ask(agent, tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}])
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == (THOUGHT, PREAMBLE, "tool_use")
    assert thought.signature
    assert [(call.name, call.input) for call in calls] == [("weather", each) for each in ARGUMENTS]
    assert "web_search" not in agent.prompt

    contents = ["wet", [{"type": "search_result", "source": "sky", "content": [{"type": "text", "text": "dry"}]}]]
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": content}
        for call, content in zip(calls, contents, strict=True)
    ]
    create(
        agent,
        [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}],
        tools=TOOLS,
    )
    assert agent.prompt.endswith(FED_BACK)


@each_way
def test_usage_splits_the_prompt_into_cached_and_not(agent, ask):
    agent.engine.script = [Output(tuple(b"ok"), "length", cached_tokens=16)]
    message = ask(agent)
    usage, counted = message.usage, agent.anthropic.messages.count_tokens(model="claude", messages=ASK).input_tokens
    assert counted == len(agent.engine.request.prompt)
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (counted - 16, 16, 2)
    assert message.stop_reason == "max_tokens"


@each_way
def test_a_stop_sequence_is_named(agent, ask):
    agent.says("one; two")
    message = ask(agent, stop_sequences=["!", "; "])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one", "stop_sequence", "; ")


def test_arguments_that_python_cannot_write_again_are_kept(agent):
    agent.says('<tool_call>{"name": "weather", "arguments": {"city": "\\ud83d", "far": 1e999}}</tool_call>')
    assert create(agent, tools=TOOLS).content[0].input == {"city": "\ud83d", "far": "1e999"}


def test_the_billing_line_is_dropped_and_a_later_system_message_stays_in_place(agent):
    billing = "x-anthropic-billing-header: cc_version=2.1.1; cc_entrypoint=cli; cch=1f2e3;"
    later = [*ASK, {"role": "system", "content": "The date changed."}]
    for system in ([{"type": "text", "text": billing}, {"type": "text", "text": "Be kind."}], f"{billing}\nBe kind."):
        create(agent, later, system=system)
        assert agent.prompt == "[system]Be kind.[user]Rain?[system]The date changed.[assistant]"


@pytest.mark.parametrize(
    ("fields", "ending", "budget"),
    [
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "<think></think>", None),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, "<think>\n", 99),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "<think>\n", 2048),
        ({"thinking": {"type": "adaptive"}}, "[assistant]", None),
    ],
)
def test_thinking_has_a_switch_and_a_budget(agent, fields, ending, budget):
    create(agent, **fields)
    assert agent.prompt.endswith(ending)
    assert agent.engine.request.steering.reasoning_budget == budget


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "tool_choice": {"type": "any"}},
        {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}},
        {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
    ],
)
def test_a_forced_call_or_a_format_becomes_a_grammar(agent, fields):
    create(agent, **fields)
    assert "city" in agent.engine.request.steering.grammar


def test_a_last_message_from_the_assistant_is_continued(agent):
    create(agent, [*ASK, {"role": "assistant", "content": "It is"}])
    assert agent.prompt.endswith("[assistant]It is")


def test_an_image_is_refused_from_the_user_and_a_placeholder_from_a_tool(agent):
    for beginning in ([], [{"role": "assistant", "content": "It shows"}]):
        with pytest.raises(anthropic.BadRequestError, match="image is not supported"):
            create(agent, [{"role": "user", "content": [IMAGE]}, *beginning])
    create(
        agent,
        [*ASK, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [IMAGE]}, IMAGE]}],
    )
    assert agent.prompt.count("[image omitted") == 2


def test_a_full_context_has_anthropics_wording_and_can_still_be_counted(agent):
    messages = [{"role": "user", "content": "a" * AGENT_CONTEXT}]
    with pytest.raises(anthropic.BadRequestError) as refusal:
        create(agent, messages)
    error = refusal.value.body["error"]
    tokens, most = map(
        int, re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    )
    assert (error["type"], most) == ("invalid_request_error", AGENT_CONTEXT - 1)
    assert agent.anthropic.messages.count_tokens(model="claude", messages=messages).input_tokens == tokens


def test_a_failure_in_mid_stream_is_an_error_event(agent):
    agent.engine.script = [Output(tuple(b"So")), UnavailableError("stage 0 died")]
    with pytest.raises(anthropic.APIStatusError, match="stage 0 died"):
        streamed(agent)


def test_the_earlier_name_of_the_format_is_enforced_too(agent):
    create(agent, extra_body={"output_format": {"type": "json_schema", "schema": CITY}})
    assert "city" in agent.engine.request.steering.grammar


def change(kind, **tool):
    return {"role": "system", "content": [{"type": kind, "tool": tool}]}


FIND = {"name": "find", "input_schema": {"type": "object"}}
FOUND = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
ADDED = change("tool_addition", type="tool_reference", name="weather")


@pytest.mark.parametrize(
    ("later", "fields", "shown"),
    [
        ([], {}, ["find"]),
        ([{"role": "user", "content": [FOUND]}], {}, ["find", "weather"]),
        ([ADDED], {}, ["find", "weather"]),
        ([ADDED, change("tool_removal", type="tool_reference", name="find")], {}, ["weather"]),
        ([change("tool_addition", type="tool_definition", definition=FIND | {"name": "new"})], {}, ["find", "new"]),
        ([], {"tool_choice": {"type": "tool", "name": "weather"}}, ["find", "weather"]),
    ],
)
def test_a_deferred_tool_is_shown_once_the_conversation_names_it(agent, later, fields, shown):
    create(agent, [*ASK, *later], tools=[TOOLS[0] | {"defer_loading": True}, FIND], **fields)
    assert re.findall(r'"name": "(\w+)"', agent.prompt) == shown
    assert "omitted" not in agent.prompt


def test_deferred_tools_are_shown_if_only_a_hosted_search_could_find_them(agent):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    create(agent, tools=[search, TOOLS[0] | {"defer_loading": True, "input_examples": [{"city": "Oslo"}]}])
    assert re.findall(r'"name": "(\w+)"', agent.prompt) == ["weather"]
    assert "Oslo" in agent.prompt


def test_a_system_message_can_end_with_its_turn_and_change_the_effort(agent):
    note = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message", "output_config": {"effort": "low"}}
    create(agent, [*ASK, note], output_config={"effort": "high"})
    assert "Hurry." in agent.prompt
    assert agent.engine.request.steering.reasoning_budget == 2048
    create(agent, [*ASK, note, {"role": "assistant", "content": "No."}, *ASK])
    assert "Hurry." not in agent.prompt
