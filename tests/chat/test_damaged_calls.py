"""An agent runs what it is given, so it gets a whole call or none. These go through HTTP, in every protocol."""

import functools
import itertools
import json
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from ktray.api import endpoint
from ktray.chat.formats import FORMATS
from ktray.messages.generation import Logprobs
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
QUOTES = '<tool_call>\n{"name":"save","arguments":{"path":"a","text":"print("hello")\nmore"}}\n</tool_call>'
CUT = written("hermes", PEARS).partition("ars")[0]
# The format, what the model writes, how the engine ends it, and the whole calls and the text that a client must get.
UNFINISHED = {
    "unescaped quotes": ("hermes", QUOTES, "stop", [], '"print("hello")\nmore"'),
    "two readings": ("qwen3-coder", AMBIGUOUS, "stop", [APPLES], "<parameter=mode>\nb"),
    "stop token": ("hermes", CUT, "stop", [], '"text": "pe'),
    "length limit": ("hermes", CUT, "length", [], '"text": "pe'),
    "length limit after a call": ("hermes", f"{written('hermes', APPLES)}\n{CUT}", "length", [APPLES], '"text": "pe'),
}


def chat(server, stream):
    """Like the next three, returns the calls, the content and the finish reason. Each call must come in one piece."""
    create = functools.partial(server.client.chat.completions.create, model="m", messages=ASK, tools=FUNCTIONS)
    choices = [chunk.choices[0] for chunk in create(stream=True)] if stream else create().choices
    messages = [choice.delta if stream else choice.message for choice in choices]
    functions = [call.function for message in messages for call in message.tool_calls or ()]
    calls = [(function.name, json.loads(function.arguments)) for function in functions]
    return calls, "".join(message.content or "" for message in messages), choices[-1].finish_reason


def responses(server, stream):
    tools = [{"type": "function", **each["function"]} for each in FUNCTIONS]
    create = functools.partial(server.client.responses.create, model="m", input=ASK, tools=tools)
    events = [*create(stream=True)] if stream else []
    response = events[-1].response if stream else create()
    items = [item for item in response.output if item.type == "function_call"]
    pieces = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert pieces == [item.arguments for item in items if stream]
    assert all(item.status == "completed" for item in items)
    return [(item.name, json.loads(item.arguments)) for item in items], response.output_text, response.status


def anthropic(server, stream):
    """The SDK's stream helper makes an input of unfinished JSON, as LangChain does."""
    tools = [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()]
    request = {"model": "m", "messages": ASK, "tools": tools, "max_tokens": 2000}
    if stream:
        with server.anthropic.messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = server.anthropic.messages.create(**request)
    calls = [(block.name, block.input) for block in message.content if block.type == "tool_use"]
    return calls, "".join(block.text for block in message.content if block.type == "text"), message.stop_reason


def ollama(server, stream):
    answer = server.ollama.chat("m", ASK, tools=FUNCTIONS, stream=stream)
    lines = [*answer] if stream else [answer]
    calls = [(call.function.name, call.function.arguments) for line in lines for call in line.message.tool_calls or ()]
    return calls, "".join(line.message.content or "" for line in lines), lines[-1].done_reason


# Each protocol's finish reason for an answer without a call, one with a call, and one that reached its limit.
FINISHES = {
    chat: ("stop", "tool_calls", "length"),
    responses: ("completed", "completed", "incomplete"),
    anthropic: ("end_turn", "tool_use", "max_tokens"),
    ollama: ("stop", "stop", "length"),
}
WAYS = [*itertools.product(FINISHES, [False, True])]


@pytest.fixture(scope="module")
def model_that_writes():
    with ExitStack() as running:
        server_for = functools.cache(lambda name: running.enter_context(serve(published(name), context=20_000)))

        def scripted(name, text, reason="stop"):
            server = server_for(name)
            ends = server.codec.end_tokens if reason == "stop" else ()
            server.engine.script = grouped([*server.codec.encode(text), *ends], 7, reason)
            return server

        yield scripted


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_fault_gives_the_right_result(model_that_writes, case):
    name, text, calls, content = CASES[case]
    server = model_that_writes(name, text)
    for protocol, stream in WAYS:
        assert protocol(server, stream) == (calls, content, FINISHES[protocol][bool(calls)]), (protocol, stream)


@pytest.mark.parametrize("case", UNFINISHED)
def test_an_unfinished_call_is_text_and_the_one_before_it_can_be_run(model_that_writes, case):
    name, text, reason, whole_calls, fragment = UNFINISHED[case]
    server = model_that_writes(name, text, reason)
    for protocol, stream in WAYS:
        calls, content, finish = protocol(server, stream)
        assert (calls, finish) == (whole_calls, FINISHES[protocol][2 if reason == "length" else bool(whole_calls)])
        assert content.startswith('Unfinished call of save: {"path":')
        assert fragment in content


def test_held_calls_lose_no_token_and_no_log_probability(model_that_writes):
    server = model_that_writes("hermes", f"{written('hermes', APPLES)}\nNext.\n{QUOTES}")
    tokens = [token for output in server.engine.script for token in output.tokens]
    server.engine.script = [
        replace(output, logprobs=tuple(Logprobs(-token, ()) for token in output.tokens))
        for output in server.engine.script
    ]
    request = {"model": "m", "messages": ASK, "tools": FUNCTIONS, "logprobs": True}
    create = functools.partial(server.client.chat.completions.create, **request, extra_body={"return_token_ids": True})
    for choices in (create().choices, [chunk.choices[0] for chunk in create(stream=True)]):
        assert [token for choice in choices for token in choice.token_ids] == tokens
        assert [-each.logprob for choice in choices for each in choice.logprobs.content] == tokens

    tools = [{"type": "function", **each["function"]} for each in FUNCTIONS]
    (text,) = server.client.responses.create(model="m", input=ASK, tools=tools, top_logprobs=1).output[-1].content
    assert "Next.\n\nUnfinished call of save: " in text.text
    between_tags = QUOTES.split()[1:-1]  # The tags are control tokens, which have no text.
    assert "".join(each.token for each in text.logprobs).split() == ["Next.", *between_tags]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": ASK, "tools": FUNCTIONS}),
        ("/v1/responses", {"input": ASK, "tools": [{"type": "function", "name": "save"}]}),
        ("/v1/messages", {"messages": ASK, "tools": [{"name": "save"}]}),
        ("/api/chat", {"messages": ASK, "tools": FUNCTIONS}),
    ],
)
def test_heartbeats_go_on_while_a_call_is_held(model_that_writes, monkeypatch, path, body):
    monkeypatch.setattr(endpoint, "HEARTBEAT_SECONDS", 0.0)
    server = model_that_writes("hermes", written("hermes", ("save", {"text": "apples " * 100})))
    with closing(server.send("POST", path, body | {"stream": True})) as connection:
        events = [line for line in connection.getresponse() if b"{" in line]
    assert [b"apples" in event for event in events].index(True) > len(server.engine.script) // 2
