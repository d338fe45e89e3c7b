import openai
import pytest

from ktray.api.body import MAX_BODY_BYTES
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
        ("prompt", ["a", "b"], "several prompts"),
        ("prompt", "a\ud800", "surrogate"),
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
        ("stop", ["\udc00"], "unicode"),
        ("stop", ["a" * 257], "256"),
        ("stop", ["a"] * 65, "64"),
        ("n", 2, "not supported"),
        ("tools", [{"type": "function"}], "not supported"),
        ("logprobs", True, "not supported"),
        ("logprobs", 0, "not supported"),
        ("echo", True, "not supported"),
        ("response_format", {"type": "json_object"}, "not supported"),
        ("presence_penalty", 0.5, "not supported"),
        ("frequency_penalty", float("nan"), "not supported"),
        ("logit_bias", {"1": 5}, "not supported"),
    ],
)
def test_a_bad_field_is_named_with_its_cause(server, field, value, cause):
    error = refusal(server, COMPLETIONS, {"prompt": "a", field: value})
    assert error["param"].partition("[")[0] == field
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("messages", "param", "cause"),
    [
        (None, "messages", "required"),
        ([], "messages", "at least 1"),
        ("hi", "messages", "list"),
        (["hi"], "messages[0]", "JSON object"),
        ([{"role": "wizard", "content": "a"}], "messages[0].role", "'assistant'"),
        ([{"role": "\ud800", "content": "a"}], "messages[0].role", "unicode"),
        ([{"role": "tool", "content": "a"}], "messages[0]", "not supported"),
        ([{"role": "assistant", "tool_calls": [{}]}], "messages[0]", "tool_calls"),
        (user(None), "messages[0].content", "required"),
        (user(5), "messages[0].content", "string or a list"),
        (user("\udfff"), "messages[0].content", "surrogate"),
        (user([{"type": "text"}]), "messages[0].content", "part 0"),
        (user([{"type": "image_url"}]), "messages[0].content", "image_url"),
        (user([{"type": "\ud800"}]), "messages[0].content", "only text"),
        (user("raise"), "messages", "roles must alternate"),
    ],
)
def test_bad_messages_are_named_with_their_cause(server, messages, param, cause):
    error = refusal(server, CHAT, {"messages": messages, "stream": True})
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize("length", [CONTEXT, 1000])
def test_a_prompt_that_leaves_no_room_is_told_both_lengths(server, length):
    with pytest.raises(openai.BadRequestError, match=rf"{length} tokens.*{CONTEXT} tokens") as caught:
        server.complete(prompt="a" * length, stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_an_oversized_body_is_refused(server):
    assert "8.0 MiB" in refusal(server, COMPLETIONS, b" " * (2 * MAX_BODY_BYTES), 413)["message"]


@pytest.mark.parametrize(("method", "path", "status"), [("POST", "/v1/embeddings", 404), ("GET", CHAT, 405)])
def test_unknown_routes_and_methods_get_json(server, method, path, status):
    assert f"{method} {path}" in refusal(server, path, None, status, method)["message"]
