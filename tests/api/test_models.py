"""Several models on one endpoint."""

import asyncio
import threading
from contextlib import ExitStack, closing

import anthropic
import ollama
import openai
import pytest

from ktray.api import dispatch, models
from ktray.api.body import parse_body
from ktray.errors import UnavailableError
from tests.api.samples import AGENT_CONTEXT, AGENT_TEMPLATE, ASK
from tests.api.server import CONTEXT, HANG, PATIENCE
from tests.support.server import wait_until

TINY, AGENT = "org/tiny", "org/agent"
NOT_FOUND = "model 'other' not found; this server has 'org/tiny', 'org/agent'"
GENERATIONS = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": ASK},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": ASK},
    "/api/chat": {"messages": ASK, "stream": False},
    "/api/generate": {"prompt": "a", "stream": False},
}
OTHER_POSTS = {
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [97]},
    "/v1/messages/count_tokens": {"messages": ASK},
    "/api/show": {},
}


def complete(server, model):
    return server.call("POST", "/v1/completions", {"model": model, "prompt": "a"})[0]


@pytest.mark.parametrize("path", GENERATIONS)
def test_the_named_model_answers_and_without_a_name_the_first(pair, path):
    asked = [{"model": AGENT}, {"model": f"{AGENT}:latest"}, {"model": TINY}, {"model": None}, {}]
    answered = [pair.call("POST", path, GENERATIONS[path] | name)[1]["model"] for name in asked]
    assert answered == [AGENT, AGENT, TINY, TINY, TINY]
    assert [len(engine.requests) for engine in pair.engines] == [3, 2]
    assert pair.engines[1].request.max_tokens == 7 < pair.engine.request.max_tokens


def test_each_model_has_its_own_tokenizer_and_limits(pair):
    def tokenized(model):
        return pair.call("POST", "/tokenize", {"model": model, "messages": ASK})[1]

    def counted(model):
        return pair.anthropic.messages.count_tokens(model=model, messages=ASK).input_tokens

    tiny, agent = tokenized(TINY), tokenized(AGENT)
    assert (tiny["max_model_len"], agent["max_model_len"]) == (CONTEXT, AGENT_CONTEXT)
    assert counted(TINY) == tiny["count"] != agent["count"] == counted(AGENT)
    assert pair.call("GET", f"/tokenizer_info?model={AGENT}")[1]["chat_template"] == AGENT_TEMPLATE
    assert pair.ollama.show(f"{AGENT}:latest").template == AGENT_TEMPLATE != pair.ollama.show(TINY).template
    assert pair.call("POST", "/api/show", {"name": AGENT})[1]["template"] == AGENT_TEMPLATE
    assert pair.client.models.retrieve(AGENT).max_model_len == AGENT_CONTEXT


def test_every_route_refuses_an_unknown_model_and_lists_the_names(pair):
    answers = [pair.call("POST", path, body | {"model": "other"}) for path, body in (GENERATIONS | OTHER_POSTS).items()]
    for path in ("/v1/models/other", "/tokenizer_info?model=other", "/stats?model=other", "/health?model=other"):
        answers.append(pair.call("GET", path))
    for status, answer in answers:
        error = answer["error"]
        assert (status, error if isinstance(error, str) else error["message"]) == (404, NOT_FOUND)


def test_clients_recognise_an_unknown_model(pair):
    with pytest.raises(openai.NotFoundError) as refused:
        pair.client.chat.completions.create(model="other", messages=ASK)
    assert (refused.value.code, refused.value.param) == ("model_not_found", "model")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        pair.anthropic.messages.create(model="other", messages=ASK, max_tokens=1)
    with pytest.raises(ollama.ResponseError, match=r"not found.*404"):
        pair.ollama.chat("other", ASK)


def test_a_model_that_is_down_is_listed_and_the_other_answers(pair):
    pair.engine.failure = UnavailableError("the model is loading")
    listed = [(model.id, model.max_model_len) for model in pair.client.models.list()]
    assert listed == [(TINY, None), (AGENT, AGENT_CONTEXT)]
    assert [model.model for model in pair.ollama.list().models] == [TINY, AGENT]
    assert [model.model for model in pair.ollama.ps().models] == [AGENT]
    assert (complete(pair, TINY), complete(pair, AGENT)) == (503, 200)


def test_a_silent_engine_does_not_hold_up_the_list(pair, monkeypatch):
    monkeypatch.setattr(models, "SURVEY_SECONDS", 0.01)
    monkeypatch.setattr(pair.engine, "limits", asyncio.Event().wait)
    first, second = pair.client.models.list()
    assert (first.id, first.max_model_len, second.id) == (TINY, None, AGENT)


def test_one_models_full_queue_leaves_the_other_open(pair):
    pair.engine.script = [HANG]
    with ExitStack() as open_requests:
        for count in (1, 2):
            open_requests.enter_context(closing(pair.send("POST", "/v1/completions", {"prompt": "a"})))
            wait_until(lambda count=count: pair.engine.open == count)
        assert (complete(pair, TINY), complete(pair, AGENT)) == (429, 200)
    wait_until(lambda: not pair.engine.open)


def test_bodies_are_bounded_in_number_before_their_model_is_known(pair, monkeypatch):
    begun, may_end = threading.Semaphore(0), threading.Event()

    def slow_parse(*given):
        begun.release()
        assert may_end.wait(PATIENCE)
        return parse_body(*given)

    monkeypatch.setattr(dispatch, "parse_body", slow_parse)
    with ExitStack() as open_requests:
        held = []
        for model in (TINY, TINY, AGENT, AGENT):
            body = {"model": model, "prompt": "a"}
            held.append(open_requests.enter_context(closing(pair.send("POST", "/tokenize", body))))
            assert begun.acquire(timeout=PATIENCE)
        status, answer = pair.call("POST", "/tokenize", body)
        may_end.set()
        assert status == 429
        assert "4 bodies" in answer["error"]["message"]
        assert {connection.getresponse().status for connection in held} == {200}


def test_totals_are_counted_by_model(pair):
    def served():
        queries = ("", f"?model={TINY}", f"?model={AGENT}")
        return [pair.call("GET", f"/stats{query}")[1]["served"]["requests"] for query in queries]

    before = served()
    complete(pair, AGENT)
    assert [now - then for now, then in zip(served(), before, strict=True)] == [0, 0, 1]
