"""OpenAI's responses, through its own client, whose types are the oracle for every event."""

import json
from dataclasses import replace

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from ktray.errors import UnavailableError
from ktray.messages.generation import Logprobs, Output
from tests.api.samples import AGENT_CONTEXT, ARGUMENTS, ASK, CITY, FED_BACK, PREAMBLE, THOUGHT, TURN, WEATHER, call

TOOLS = [{"type": "function", **WEATHER}]
PATCH = '*** Begin Patch\n+print("é")\n*** End Patch'
CODEX_TOOLS = [
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"},
    },
    {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": TOOLS},
    {"type": "web_search", "external_web_access": False},
]
EVENT = TypeAdapter(ResponseStreamEvent)


def create(server, input=ASK, **fields):
    return Response.model_validate(server.client.responses.create(model="m", input=input, **fields).to_dict())


def streamed(server, **fields):
    events = [*server.client.responses.create(model="m", input=ASK, stream=True, **fields)]
    events = [EVENT.validate_python(event.to_dict()) for event in events]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        assert text == (
            item.content[0].text
            if hasattr(item, "content")
            else item.input
            if hasattr(item, "input")
            else item.arguments
        )
    return response


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize("ask", [create, streamed])
def test_reasoning_and_calls_are_items_that_can_be_sent_back(agent, ask, size):
    agent.says(TURN, size)
    response = ask(agent, tools=TOOLS, instructions="Be brief.")
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", THOUGHT, PREAMBLE)
    assert [(each.name, json.loads(each.arguments)) for each in calls] == [("weather", each) for each in ARGUMENTS]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (
        len(agent.engine.request.prompt),
        len(TURN.encode()) + 1,
    )
    assert agent.prompt.endswith("[system]Be brief.[user]Rain?[assistant]")

    outputs = ["wet", [{"type": "input_text", "text": "dry"}]]
    results = [
        {"type": "function_call_output", "call_id": each.call_id, "output": output}
        for each, output in zip(calls, outputs, strict=True)
    ]
    create(agent, [*ASK, *response.output, *results], tools=TOOLS)
    assert agent.prompt.endswith(FED_BACK)


def test_the_clients_own_helper_follows_the_stream(agent):
    agent.says(TURN)
    with agent.client.responses.stream(model="m", input="Rain?", tools=TOOLS) as stream:
        assert stream.get_final_response().output_text == PREAMBLE


@pytest.mark.parametrize("ask", [create, streamed])
def test_custom_and_namespaced_tools_round_trip_and_hosted_ones_are_skipped(agent, ask):
    said = call("apply_patch", {"input": PATCH}) + call("mcp__sky__weather", ARGUMENTS[0])
    agent.says(said)
    patch, weather = ask(agent, tools=CODEX_TOOLS).output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "mcp__sky", "weather")
    assert "start: PATCH" in agent.prompt
    assert "web_search" not in agent.prompt

    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"},
        {
            "type": "function_call_output",
            "call_id": weather.call_id,
            "output": [{"type": "input_image", "image_url": "data:"}],
        },
    ]
    create(
        agent,
        [*ASK, {"type": "computer_call_output", "output": {"type": "computer_screenshot"}}, patch, weather, *results],
        tools=CODEX_TOOLS,
    )
    assert agent.prompt.endswith(f"{said}[tool]Done[tool][input_image omitted: this model reads only text][assistant]")


@pytest.mark.parametrize("ask", [create, streamed])
def test_an_answer_that_is_cut_short_is_incomplete(agent, ask):
    agent.says("<think>Hm", reason="length")
    response = ask(agent, max_output_tokens=9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [(item.content[0].text, item.status) for item in response.output] == [("Hm", "incomplete")]
    assert agent.engine.request.max_tokens == 9


@pytest.mark.parametrize("ask", [create, streamed])
def test_no_part_of_a_damaged_custom_call_reaches_its_tool(agent, ask):
    agent.says('<tool_call>{"name": "apply_patch", "arguments": {"input": "echo "hi" > f"}}</tool_call>')
    (item,) = ask(agent, tools=CODEX_TOOLS).output
    assert item.content[0].text.startswith('Unfinished call of apply_patch: {"input": "echo "hi" > f"}')


def test_only_the_allowed_tools_are_offered(agent):
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "apply_patch"}]}
    create(agent, tools=CODEX_TOOLS, tool_choice=allowed)
    assert "apply_patch" in agent.engine.request.steering.grammar
    assert "weather" not in agent.prompt


def test_a_format_a_named_tool_and_an_effort_reach_the_engine(agent):
    create(agent, text={"format": {"type": "json_schema", "name": "c", "schema": CITY}}, reasoning={"effort": "low"})
    assert "city" in agent.engine.request.steering.grammar
    assert agent.engine.request.steering.reasoning_budget == 2048
    create(agent, tools=CODEX_TOOLS, tool_choice={"type": "custom", "name": "apply_patch"})
    assert "apply_patch" in agent.engine.request.steering.grammar
    assert "weather" not in agent.engine.request.steering.grammar


def test_a_full_context_is_an_error_status_or_in_a_stream_a_failed_response(agent):
    with pytest.raises(openai.BadRequestError) as refusal:
        create(agent, "a" * AGENT_CONTEXT)
    *_, last = agent.client.responses.create(model="m", input="a" * AGENT_CONTEXT, stream=True)
    assert last.type == "response.failed"
    assert refusal.value.code == last.response.error.code == "context_length_exceeded"


def test_a_failure_in_mid_stream_is_a_failed_response(agent):
    agent.engine.script = [Output(tuple(b"So")), UnavailableError("stage 0 died")]
    *_, last = agent.client.responses.create(model="m", input="a", stream=True)
    assert EVENT.validate_python(last.to_dict()).response.error.message == "stage 0 died"


@pytest.mark.parametrize(
    "fields", [{"previous_response_id": "resp_1"}, {"input": [{"type": "item_reference", "id": "m"}]}]
)
def test_stored_state_is_refused_with_the_way_out(agent, fields):
    with pytest.raises(openai.BadRequestError, match="send the whole conversation"):
        create(agent, **fields)


def test_a_message_from_another_agent_is_read_even_where_codex_calls_it_encrypted(agent):
    def message(task):
        content = [{"type": "input_text", "text": "Payload:"}, {"type": "encrypted_content", "encrypted_content": task}]
        return {"type": "agent_message", "author": "/lead", "recipient": "/lead/one", "content": content}

    create(agent, [*ASK, message("Count the clouds.")])
    assert agent.prompt.endswith("Message from /lead:\nPayload:\nCount the clouds.[assistant]")
    with pytest.raises(openai.BadRequestError, match="encrypted_content is not supported"):
        create(agent, [*ASK, message("gAAAAABo3x_-9Qk=")])


def test_an_image_is_refused_although_its_question_is_an_item_of_its_own(agent):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}
    with pytest.raises(openai.BadRequestError, match=r"input\[0\].content: input_image is not supported"):
        create(agent, [image, *ASK])
    for going_on in (ASK, [{"role": "assistant", "content": "No."}, *ASK]):  # a client resends what was refused
        create(agent, [image, *ASK, *going_on])
        assert "[input_image omitted" in agent.prompt


@pytest.mark.parametrize("size", [1, 1000])
def test_each_text_has_the_log_probabilities_of_its_own_tokens(agent, size):
    agent.says(f"<think>Hm</think>\n\nSo é\n{call('weather', ARGUMENTS[0])}\nDone.", size)
    agent.engine.script = [
        replace(output, logprobs=tuple(Logprobs(-token, ((65, -0.5),)) for token in output.tokens))
        for output in agent.engine.script
    ]
    wanted = {"tools": TOOLS, "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    for response in (create(agent, **wanted), streamed(agent, **wanted)):
        texts = [item.content[0] for item in response.output if item.type == "message"]
        assert [text.text.strip() for text in texts] == ["So é", "Done."]
        for text in texts:
            assert [(each.bytes, each.logprob) for each in text.logprobs] == [([n], -n) for n in text.text.encode()]
            assert {each.top_logprobs[0].token for each in text.logprobs} == {"A"}
    events = agent.client.responses.create(model="m", input=ASK, stream=True, **wanted)
    deltas = [each.logprob for event in events if event.type == "response.output_text.delta" for each in event.logprobs]
    assert deltas == [each.logprob for text in texts for each in text.logprobs]
    assert agent.engine.request.logprobs == 1
    assert create(agent).output[1].content[0].logprobs is None
