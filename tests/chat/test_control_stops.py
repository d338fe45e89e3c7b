"""Stop strings that spell control tokens, which add no text of their own."""

import pytest

from ktray.chat.conversation import Chat
from ktray.messages.generation import Output
from tests.api.server import serve
from tests.chat.chats import QUESTION, TOOLS, Answer, published, read, stand_in
from tests.chat.test_calls import CALLS, WRITTEN, every_format


@pytest.mark.parametrize(
    ("written", "stops", "text", "stopped"),
    [
        ("a<s>b", ["<s>"], "a", "<s>"),
        ("a\n<s>b\n<s>user", ["\n<s>user"], "a\nb", "\n<s>user"),
        ("a<s></s>b", ["<s></s>"], "a", "<s></s>"),
        ("a<s>b", ["<", "s>", "s"], "ab", None),
        ("xa<s>b", ["ab", "<s>c"], "x", "ab"),
        ("xa<s>b", ["ab", "<s>"], "xa", "<s>"),
        ("a<s>", ["<s>c"], "a", None),
    ],
)
@pytest.mark.parametrize("kind", ["completion", "chat", "chat with tools"])
def test_a_stop_string_matches_a_control_token_by_its_whole_spelling(kind, written, stops, text, stopped):
    codec = stand_in("hermes")
    tokens = codec.encode(written)
    if kind == "completion":
        stream = codec.text_stream(stops)
        pieces = [*map(stream.push, tokens), stream.finish()]
    else:
        stream = codec.chat_stream(codec.prepare_chat(Chat([QUESTION], TOOLS if "tools" in kind else ())), stops)
        parts = [part for token in tokens for part in stream.push(token)] + stream.finish(cut_short=False)
        pieces = [part.text for part in parts]
    assert ("".join(pieces), stream.stopped) == (text, stopped)


def test_the_same_spelling_in_ordinary_tokens_matches_too():
    stream = stand_in("hermes").text_stream(["<s>"])
    assert ("".join(map(stream.push, b"a<s>b")), stream.stopped) == ("a", "<s>")


def test_it_applies_only_after_reasoning():
    assert read(stand_in("hermes"), "<think>a<s>b</think>c<s>d", stops=["<s>"]) == Answer("c", reasoning="ab")


@every_format
def test_the_calls_before_it_are_kept(name):
    assert read(stand_in(name), f"{WRITTEN[name]}<s>More.", TOOLS, stops=["<s>"]) == Answer(calls=CALLS)


def test_granites_role_token_ends_a_completion_over_http():
    with serve(published("granite")) as server:
        server.engine.script = [Output((49152,) * 4, "length")]
        answer = server.complete(prompt=[1], max_tokens=4, stop=["<|start_of_role|>"])
    assert (answer.choices[0].text, answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("", "stop", 1)
