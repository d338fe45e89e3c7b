import json

import pytest

from ktray.api.query import Defaults, Tuning
from ktray.chat.codec import load_codec
from ktray.messages.generation import Output, Sampling, Steering
from ktray.settings import Settings
from tests.api.server import CONTEXT, serve
from tests.chat.files import BOS, EOS, write_folder

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tuned_server(tmp_path_factory):
    settings = Settings(model="m", temperature=0.6, top_p=0.95, top_k=20, max_tokens=40, force_think=True)
    with serve(load_codec(write_folder(tmp_path_factory.mktemp("model")), settings), settings) as server:
        yield server


@pytest.fixture
def server(tuned_server):
    tuned_server.engine.reset()
    return tuned_server


@pytest.mark.parametrize(
    ("fields", "sampling"),
    [
        ({}, Sampling(0.6, 20, 0.95, 1)),
        ({"temperature": None, "top_k": -1}, Sampling(0.6, 0, 0.95, 1)),
        ({"temperature": 1, "top_p": 1, "top_k": 0}, Sampling(1.0, 0, 1.0, 1)),
        ({"temperature": 0}, Sampling(seed=1)),
    ],
)
def test_the_servers_sampling_fills_in_what_a_request_leaves_out(server, fields, sampling):
    server.call("POST", "/v1/chat/completions", {"messages": HELLO, "seed": 1, **fields})
    assert server.engine.request.sampling == sampling


def test_a_default_of_zero_is_kept():
    assert Defaults.of(Settings(model="m", temperature=0), {"temperature": 0.6}) == Defaults(Tuning(temperature=0.0))


def test_a_request_beats_the_flags_and_these_beat_the_models_generation_config(tmp_path):
    recommended = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
    (write_folder(tmp_path) / "generation_config.json").write_text(json.dumps(recommended))
    with serve(load_codec(tmp_path), Settings(model="m", top_k=5, top_p=0.9, presence_penalty=1.5)) as server:
        server.complete(prompt="a", top_p=0.5, temperature=None, seed=1)
    request = server.engine.request
    assert request.sampling == Sampling(0.7, 5, 0.5, 1)
    assert request.steering == Steering(repetition_penalty=1.05, presence_penalty=1.5)


@pytest.mark.parametrize(
    ("options", "fields", "ending", "budget"),
    [
        ({"reasoning_effort": "none"}, {}, "</think>", None),
        ({"reasoning_effort": "none"}, {"reasoning_effort": "low"}, "<think>", 2048),
        ({"reasoning_effort": "minimal"}, {}, "<think>", 256),
        ({"reasoning_effort": "none"}, {"thinking": True}, "[assistant]", None),
        ({"reasoning_effort": "low"}, {"thinking_budget": 7}, "<think>", 7),
        ({"reasoning_budget": 50}, {}, "<think>", 50),
        ({"reasoning_budget": 50}, {"reasoning_effort": "high"}, "<think>", 50),
    ],
)
def test_the_server_has_a_default_for_reasoning_and_a_ceiling(agent_codec, options, fields, ending, budget):
    with serve(agent_codec, Settings(model="m", **options)) as server:
        server.client.chat.completions.create(model="m", messages=HELLO, extra_body=fields)
    assert server.prompt.rstrip().endswith(ending)
    assert server.engine.request.steering.reasoning_budget == budget


@pytest.mark.parametrize(
    ("route", "fields", "limit"),
    [
        ("chat/completions", {"messages": HELLO}, 40),
        ("completions", {"prompt": "a"}, 40),
        ("completions", {"prompt": "a", "max_tokens": 5}, 5),
        ("completions", {"prompt": "a", "max_completion_tokens": 100}, 40),
        ("completions", {"prompt": "a" * (CONTEXT - 3)}, 3),
    ],
)
def test_max_tokens_is_the_default_and_the_ceiling(server, route, fields, limit):
    server.call("POST", f"/v1/{route}", fields)
    assert server.engine.request.max_tokens == limit


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("text", "reasoning", "content"), [("h\nm</think>Yes\nNo", "h\nm", "Yes"), ("", "", "")])
def test_a_forced_think_block_is_reasoning_and_stops_apply_after_it(server, stream, text, reasoning, content):
    server.engine.script = [*(Output((byte,)) for byte in text.encode()), Output((EOS,), "stop")]
    answer = server.client.chat.completions.create(model="m", messages=HELLO, stream=stream, stop="\n")
    pieces = [c.choices[0].delta.to_dict() for c in answer] if stream else [answer.choices[0].message.to_dict()]
    joined = ["".join(piece.get(name, "") for piece in pieces) for name in ("reasoning_content", "content")]
    assert joined == [reasoning, content]
    assert server.engine.request.prompt == (BOS, *b"[user]hi[assistant]<think>\n")


def test_completions_get_no_think_block(server):
    assert server.complete(prompt="a<think>").choices[0].text == "ok"
    assert server.engine.request.prompt == tuple(b"a<think>")
