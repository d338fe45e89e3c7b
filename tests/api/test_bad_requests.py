import re

import openai
import pytest

from ktray.api.uploads import MAX_BODY_BYTES
from tests.api.server import CONTEXT, VOCAB

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


def refusal(server, path, body, status=400, method="POST"):
    actual, answer = server.call(method, path, body)
    assert (actual, answer["error"]["type"]) == (status, "invalid_request_error"), answer
    assert server.engine.request is None
    return answer["error"]


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(b"", "not valid JSON", id="empty"),
        pytest.param(b'{"prompt": ', "not valid JSON", id="cut short"),
        pytest.param(b'{"prompt": "\xff"}', "not valid JSON", id="not UTF-8"),
        pytest.param(b"[1]", "must be a JSON object", id="array"),
        pytest.param(b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "100 levels", id="just too deep"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"seed": ' + b"9" * 5000 + b"}", "too many digits", id="endless integer"),
    ],
)
def test_a_body_that_is_no_json_object_is_refused(server, body, cause):
    assert cause in refusal(server, COMPLETIONS, body)["message"]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("prompt", None, "required"),
        ("prompt", "", "empty"),
        ("prompt", [], "empty"),
        ("prompt", [[]], "empty"),
        ("prompt", 5, "string or a list"),
        ("prompt", [1, True], "string or a list"),
        ("prompt", [1.5], "string or a list"),
        ("prompt", ["a", 5], "string or a list"),
        ("prompt", [-1], "token id -1"),
        ("prompt", [0, VOCAB], f"token id {VOCAB}"),
        ("prompt", [10**30], "outside the vocabulary"),
        ("temperature", "1", "number"),
        ("temperature", -0.1, "greater than or equal to 0"),
        ("temperature", float("nan"), "finite"),
        ("temperature", float("inf"), "finite"),
        ("temperature", 1e39, "less than"),
        pytest.param("temperature", 10**400, "number", id="temperature-beyond-float"),
        ("top_p", 1.1, "less than or equal to 1"),
        ("top_k", -2, "greater than"),
        ("seed", 1.5, "integer"),
        ("max_tokens", 0, "greater than"),
        ("max_tokens", True, "integer"),
        ("stream", "yes", "boolean"),
        ("stream_options", [], "JSON object"),
        ("stop", 5, "list"),
        ("stop", [None], "string"),
        ("stop", ["a" * 257], "256"),
        ("stop", ["a"] * 65, "64"),
        ("n", 0, "greater than"),
        ("n", 129, "128"),
        ("best_of", 2, "not supported"),
        ("suffix", "end", "not supported"),
        ("logprobs", True, "integer"),
        ("logprobs", 21, "20"),
        ("min_p", 2, "less than"),
        ("repetition_penalty", 0, "greater than"),
        ("presence_penalty", 2.5, "less than"),
        ("frequency_penalty", float("nan"), "finite"),
        ("logit_bias", {"1": 101}, "100"),
        ("logit_bias", {"one": 5}, "pattern"),
        ("logit_bias", {str(VOCAB): 5}, "outside the vocabulary"),
        ("response_format", {"type": "json_schema"}, "needs a schema"),
        ("response_format", {"type": "json_schema", "schema": {"type": "wizard"}}, "wizard"),
        pytest.param(
            "response_format", {"type": "json_object", "schema": {"title": "a" * 300_000}}, "262,144", id="large"
        ),
    ],
)
def test_a_bad_field_is_named_with_its_cause(server, field, value, cause):
    error = refusal(server, COMPLETIONS, {"prompt": "a", field: value})
    assert re.split(r"[.\[]", error["param"])[0] == field
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("messages", "param", "cause"),
    [
        (None, "messages", "required"),
        ([], "messages", "at least 1"),
        ("hi", "messages", "list"),
        (["hi"], "messages[0]", "JSON object"),
        ([{"role": "wizard", "content": "a"}], "messages[0].role", "'assistant'"),
        ([{"role": "\ud800", "content": "a"}], "messages[0].role", "'assistant'"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0].tool_calls[0].function", "required"),
        (user(None), "messages[0].content", "required"),
        (user(5), "messages[0].content", "string or a list"),
        (user([{"type": "text"}]), "messages[0].content[0]", "needs a text"),
        (user([{"type": "image_url"}]), "messages[0].content", "image_url"),
        (user([{"type": "\ud800"}]), "messages[0].content[0].type", "pattern"),
        (user("raise"), "messages", "roles must alternate"),
    ],
)
def test_bad_messages_are_named_with_their_cause(server, messages, param, cause):
    error = refusal(server, CHAT, {"messages": messages, "stream": True})
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize("length", [CONTEXT, 1000])
def test_a_prompt_that_leaves_no_room_is_told_both_lengths(server, length):
    with pytest.raises(
        openai.BadRequestError, match=rf"maximum context length is {CONTEXT} tokens.*{length} tokens"
    ) as caught:
        server.complete(prompt="a" * length, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_an_oversized_body_is_refused(server):
    assert "32.0 MiB" in refusal(server, COMPLETIONS, b" " * (2 * MAX_BODY_BYTES), 413)["message"]


def test_too_many_values_or_too_much_text_is_refused_before_the_work(server):
    assert "2,000,000 commas" in refusal(server, COMPLETIONS, {"prompt": [1] * 2_000_001}, 413)["message"]
    assert "8,388,608" in refusal(server, CHAT, {"messages": user("a" * (9 << 20))}, 413)["message"]


def chain(length, link):
    parts = {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": parts | {str(length): {"type": "string"}}}


def array_of(items, depth=1):
    return array_of({"type": "array", "items": items}, depth - 1) if depth else items


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        pytest.param(chain(3000, array_of), "references", id="long chain"),
        pytest.param(chain(60, lambda link: array_of(link, 85)), "references", id="deep chain"),
        pytest.param({"required": [f"{i:x}" for i in range(34_000)]}, "400 properties", id="names"),
        pytest.param({"properties": {"k": {"pattern": "a?" * 50_000}}}, "pattern", id="pattern"),
    ],
)
def test_a_schema_that_would_crash_or_stall_llguidance_is_refused_and_as_a_tools_loosened(server, schema, cause):
    assert (
        cause
        in refusal(
            server, CHAT, {"messages": user("hi"), "response_format": {"type": "json_schema", "schema": schema}}
        )["message"]
    )
    _, answer = server.call(
        "POST", CHAT, {"messages": user("hi"), "tools": [tool("t", parameters=schema)], "tool_choice": "required"}
    )
    assert (cause if "required" in schema else "maximum context length") in answer["error"]["message"]


def test_too_many_answers_are_refused(server):
    assert "limit is 256" in refusal(server, COMPLETIONS, {"prompt": ["a"] * 3, "n": 100})["message"]


def tool(name, **function):
    return {"type": "function", "function": {"name": name, **function}}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "tools[0]", "needs a function"),
        ({"tools": [tool("a\n<b>")]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool(f"t{i}") for i in range(1025)]}, "tools", "1,024"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": [tool("a")], "tool_choice": tool("b")}, "tool_choice", "'b'"),
        ({"functions": [{"name": "a"}]}, "functions", "as tools"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort", "'medium'"),
    ],
)
def test_bad_tools_and_switches_are_named_with_their_cause(server, fields, param, cause):
    error = refusal(server, CHAT, {"messages": user("hi")} | fields)
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/embeddings", 404), ("GET", CHAT, 405)])
def test_unknown_routes_and_methods_get_json(server, method, path, status):
    assert f"{method} {path}" in refusal(server, path, None, status, method)["message"]
