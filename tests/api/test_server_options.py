import pytest

from ktray.api.service import Defaults
from ktray.chat.codec import load_codec
from ktray.messages.generation import Output, Sampling
from ktray.settings import Settings
from tests.api.server import CONTEXT, serve
from tests.chat.files import BOS, EOS, write_folder

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tuned_server(tmp_path_factory):
    settings = Settings(model="m", temperature=0.6, top_p=0.95, top_k=20, max_tokens=40, force_think=True)
    with serve(load_codec(write_folder(tmp_path_factory.mktemp("model")), settings), Defaults.of(settings)) as server:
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
    assert Defaults.of(Settings(model="m", temperature=0)) == Defaults(temperature=0.0)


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
@pytest.mark.parametrize("text", ["hm</think>Yes", ""])
def test_a_forced_think_block_is_whole_in_the_answer_and_stops_ignore_its_tag(server, stream, text):
    server.engine.script = [*(Output((byte,)) for byte in text.encode()), Output((EOS,), "stop")]
    answer = server.client.chat.completions.create(model="m", messages=HELLO, stream=stream, stop="\n")
    content = "".join(c.choices[0].delta.content for c in answer) if stream else answer.choices[0].message.content
    assert content == "<think>\n" + text
    assert server.engine.request.prompt == (BOS, *b"[user]hi[assistant]<think>\n")


def test_completions_get_no_think_block(server):
    assert server.complete(prompt="a<think>").choices[0].text == "ok"
    assert server.engine.request.prompt == tuple(b"a<think>")
