"""An agent runs what it is given, so it gets a whole call or none. These go through HTTP, in every protocol."""

import functools
import itertools
import json
from contextlib import ExitStack, suppress

import pytest

from ktray.chat.formats import FORMATS
from tests.api.server import grouped, serve
from tests.chat.chats import published

TEXT = {"type": "string"}
TOOLS = {
    "save": {"type": "object", "properties": {"path": TEXT, "text": TEXT}, "required": ["path", "text"]},
    "set_plan": {"type": "object", "properties": {"steps": {"type": "array", "items": {"type": "object"}}}},
    "shell": {"type": "object", "properties": {"command": TEXT}, "required": ["command"]},
}
FUNCTIONS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in TOOLS.items()]
ASK = [{"role": "user", "content": "Go."}]
APPLES, PEARS = ("save", {"path": "first.txt", "text": "apples"}), ("save", {"path": "second.txt", "text": "pears"})
BEANS = ("save", {"path": "beans.xml", "text": '<beans>\n  <parameter name="port">80</parameter>\n</beans>'})
NOTES = ("save", {"path": "a.md", "text": "A value ends at </arg_value>, and a call at </tool_call>."})
CLEAN = ("shell", {"command": "make clean"})


def written(name, *calls):
    return FORMATS[name].layout.render(calls)


def plan(name, text):
    return written(name, ("set_plan", {"steps": text}))


def steps(*values):
    return [("set_plan", {"steps": [*values]})]


FENCED = f"Only an illustration:\n\n```\n{written('hermes', CLEAN)}\n```\n\nI have run nothing."
FENCED_XML = f"It would be:\n~~~xml\n{written('qwen3-coder', CLEAN, PEARS)}\n~~~"
# For each kind of fault: the format, what the model writes, and the calls and content that a client must get.
CASES = {
    "closing tag in an XML file": ("qwen3-coder", written("qwen3-coder", BEANS), [BEANS], ""),
    "closing tags in a sentence": ("glm", written("glm", NOTES, PEARS), [NOTES, PEARS], ""),
    "tag dropped between calls": (
        "qwen3-coder",
        written("qwen3-coder", APPLES, PEARS).replace("apples\n</parameter>", "apples"),
        [APPLES, PEARS],
        "",
    ),
    "tag dropped between arguments": ("glm", written("glm", APPLES).replace("</arg_value>\n", "", 1), [APPLES], ""),
    "Python's list": (
        "qwen3-coder",
        plan("qwen3-coder", "[{'title': 'sweep', 'done': False}]"),
        steps({"title": "sweep", "done": False}),
        "",
    ),
    "raw line end": (
        "qwen3-coder",
        plan("qwen3-coder", '[{"title": "pack\nleave"}]'),
        steps({"title": "pack\nleave"}),
        "",
    ),
    "trailing comma and unknown escape": ("glm", plan("glm", r'[{"re": "\d",},]'), steps({"re": r"\d"}), ""),
    "fenced example": ("hermes", FENCED, [], FENCED),
    "fenced examples at the end": ("qwen3-coder", FENCED_XML, [], FENCED_XML),
    "call in unclosed reasoning": ("hermes", f"<think>\nI must clean.\n{written('hermes', CLEAN)}", [CLEAN], ""),
    "call just before the end of reasoning": (
        "deepseek-r1",
        f"So:{written('deepseek-r1', CLEAN)}</think>",
        [CLEAN],
        "",
    ),
}
# The second text may hold a tag, or its closing tag may have been dropped before another argument.
AMBIGUOUS = written("qwen3-coder", APPLES, ("save", {"path": "b.txt", "text": "a\n<parameter=mode>\nb"}))


def parsed(calls):
    """A call whose arguments are not JSON is one that no client can run."""
    for name, arguments in calls:
        with suppress(ValueError):
            yield name, json.loads(arguments)


def chat(server, stream):
    create = functools.partial(server.client.chat.completions.create, model="m", messages=ASK, tools=FUNCTIONS)
    messages = [chunk.choices[0].delta for chunk in create(stream=True)] if stream else [create().choices[0].message]
    calls = []
    for call in (call.function for message in messages for call in message.tool_calls or ()):
        calls += [[call.name, ""]] if call.name else []
        calls[-1][1] += call.arguments
    return [*parsed(calls)], "".join(message.content or "" for message in messages)


def responses(server, stream):
    tools = [{"type": "function", **each["function"]} for each in FUNCTIONS]
    create = functools.partial(server.client.responses.create, model="m", input=ASK, tools=tools)
    response = [*create(stream=True)][-1].response if stream else create()
    calls = [item for item in response.output if item.type == "function_call" and item.status == "completed"]
    return [(call.name, json.loads(call.arguments)) for call in calls], response.output_text


def anthropic(server, stream):
    tools = [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()]
    create = functools.partial(server.anthropic.messages.create, model="m", messages=ASK, tools=tools, max_tokens=2000)
    if not stream:
        blocks = create().content
        calls = [(block.name, block.input) for block in blocks if block.type == "tool_use"]
        return calls, "".join(block.text for block in blocks if block.type == "text")
    calls, text = [], ""
    for event in create(stream=True):
        if event.type == "content_block_start" and event.content_block.type == "tool_use":
            calls.append([event.content_block.name, ""])
        elif event.type == "content_block_delta" and event.delta.type == "input_json_delta":
            calls[-1][1] += event.delta.partial_json
        elif event.type == "content_block_delta" and event.delta.type == "text_delta":
            text += event.delta.text
    return [*parsed(calls)], text


def ollama(server, stream):
    answer = server.ollama.chat("m", ASK, tools=FUNCTIONS, stream=stream)
    messages = [line.message for line in (answer if stream else [answer])]
    calls = [(call.function.name, call.function.arguments) for each in messages for call in each.tool_calls or ()]
    return calls, "".join(message.content or "" for message in messages)


@pytest.fixture(scope="module")
def model_that_writes():
    with ExitStack() as running:
        server_for = functools.cache(lambda name: running.enter_context(serve(published(name), context=20_000)))

        def scripted(name, text):
            server = server_for(name)
            server.engine.script = grouped([*server.codec.encode(text), *server.codec.end_tokens], 7, "stop")
            return server

        yield scripted


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_fault_gives_the_right_result(model_that_writes, case):
    name, text, calls, content = CASES[case]
    server = model_that_writes(name, text)
    for protocol, stream in itertools.product([chat, responses, anthropic, ollama], [False, True]):
        assert protocol(server, stream) == (calls, content), (protocol.__name__, stream)


@pytest.mark.parametrize("protocol", [chat, responses, anthropic, ollama])
@pytest.mark.parametrize("stream", [False, True])
def test_an_unfinished_call_cannot_be_run_and_the_one_before_it_can(model_that_writes, protocol, stream):
    calls, content = protocol(model_that_writes("qwen3-coder", AMBIGUOUS), stream)
    assert calls == [APPLES]
    assert "<parameter=mode>\nb" in content


def test_anthropics_sdk_is_not_streamed_a_call_that_it_would_complete_by_itself(model_that_writes):
    tools = [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()]
    client = model_that_writes("qwen3-coder", AMBIGUOUS).anthropic
    with client.messages.stream(model="m", messages=ASK, tools=tools, max_tokens=2000) as stream:
        blocks = stream.get_final_message().content
    assert [(block.name, block.input) for block in blocks if block.type == "tool_use"] == [APPLES]
