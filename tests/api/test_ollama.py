"""Ollama's routes, through its own client."""

import ollama
import pytest

from ktray.errors import UnavailableError
from ktray.messages.generation import Logprobs, Output, Sampling
from tests.api.samples import AGENT_CONTEXT, ARGUMENTS, ASK, CITY, FED_BACK, PREAMBLE, THOUGHT, TURN, WEATHER

TOOLS = [{"type": "function", "function": WEATHER}]
each_way = pytest.mark.parametrize("stream", [False, True])


def lines(answer, stream):
    *others, last = answer if stream else [answer]
    assert [line.done for line in (*others, last)] == [False] * len(others) + [True]
    return [*others, last]


@pytest.mark.parametrize("size", [1, 1000])
@each_way
def test_thinking_and_calls_come_back_and_are_fed_back(agent, stream, size):
    agent.says(TURN, size)
    answer = lines(agent.ollama.chat("m", ASK, tools=TOOLS, stream=stream), stream)
    content, thinking = ("".join(line.message.get(name) or "" for line in answer) for name in ("content", "thinking"))
    calls = [call for line in answer for call in line.message.tool_calls or []]
    assert (thinking, content) == (THOUGHT, PREAMBLE)
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("weather", each) for each in ARGUMENTS
    ]
    last = answer[-1]
    assert (last.done_reason, last.prompt_eval_count, last.eval_count) == (
        "stop",
        len(agent.engine.request.prompt),
        len(TURN.encode()) + 1,
    )
    assert last.total_duration == last.prompt_eval_duration + last.eval_duration > last.eval_duration > 0

    said = {"role": "assistant", "content": content, "thinking": thinking, "tool_calls": calls}
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("wet", "dry")]
    agent.ollama.chat("m", [*ASK, said, *results], tools=TOOLS)
    assert agent.prompt.endswith(FED_BACK)


@each_way
def test_generate_uses_the_template_unless_it_is_raw(agent, stream):
    agent.says("<think>Hm</think>Yes", reason="length")
    answer = lines(agent.ollama.generate("m", "Rain?", system="Be brief.", stream=stream), stream)
    assert ["".join(line.get(name) or "" for line in answer) for name in ("thinking", "response")] == ["Hm", "Yes"]
    assert (agent.prompt, answer[-1].done_reason) == ("[system]Be brief.[user]Rain?[assistant]", "length")
    assert agent.ollama.generate("m", "Rain?", raw=True).response == "<think>Hm</think>Yes"
    assert agent.prompt == "Rain?"


def test_options_think_and_format_reach_the_engine(agent):
    options = {"temperature": 0.5, "top_k": 9.0, "seed": 3, "repeat_penalty": 1.1, "num_predict": 7, "num_ctx": 2048}
    agent.ollama.chat("m", ASK, options=options, think="low", format=CITY)
    request, steering = agent.engine.request, agent.engine.request.steering
    assert (request.sampling, request.max_tokens) == (Sampling(0.5, 9, 1.0, 3), 7)
    assert (steering.repetition_penalty, steering.reasoning_budget, "city" in steering.grammar) == (1.1, 2048, True)
    for _ in range(2):
        agent.ollama.chat("m", ASK, options={"seed": -1, "num_predict": -1}, think=False, format="json")
    assert agent.prompt.endswith("<think></think>")
    assert len({request.sampling.seed for request in agent.engine.requests}) == 3


def test_results_find_their_calls_by_name(agent):
    said = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {}}} for name in "ab"]}
    agent.ollama.chat("m", [*ASK, said, *({"role": "tool", "tool_name": name, "content": name} for name in "ba")])
    assert agent.prompt.endswith("[tool]a[tool]b[assistant]")


def test_logprobs_come_with_their_tokens(agent):
    agent.engine.script = [Output((97,), "length", logprobs=(Logprobs(-1.0, ((98, -0.5),)),))]
    (entry,) = agent.ollama.generate("m", "a", logprobs=True, top_logprobs=1).logprobs
    assert (entry.token, entry.logprob, entry.top_logprobs[0].token) == ("a", -1, "b")


def test_a_client_can_discover_and_load_the_model(agent, server):
    assert (
        [model.model for model in agent.ollama.list().models]
        == [model.model for model in agent.ollama.ps().models]
        == ["org/tiny"]
    )
    shown = agent.ollama.show("anything")
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == AGENT_CONTEXT
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert "thinking" not in server.ollama.show("anything").capabilities
    assert agent.call("GET", "/api/version")[1]["version"].count(".") == 2
    assert agent.ollama.chat("m", []).done_reason == agent.ollama.generate("m").done_reason == "load"
    assert agent.engine.request is None


def test_errors_have_ollamas_form(agent):
    with pytest.raises(ollama.ResponseError, match=r"^the input length exceeds the context length.*400"):
        agent.ollama.generate("m", "a" * AGENT_CONTEXT)
    with pytest.raises(ollama.ResponseError, match="image is not supported"):
        agent.ollama.chat("m", [{"role": "user", "content": "See", "images": [b"png"]}])
    agent.engine.script = [Output(tuple(b"So")), UnavailableError("stage 0 died")]
    with pytest.raises(ollama.ResponseError, match="stage 0 died"):
        [*agent.ollama.chat("m", ASK, stream=True)]
