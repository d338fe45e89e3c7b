import pytest

from ktray.chat.conversation import Chat, Message
from tests.chat.chats import CHATML, QUESTION, SIGNATURES, Answer, codec_with, prompt_text, published, read

REASONERS = ["deepseek-r1", "deepseek-v3.1", "glm", "hermes"]
OTHERS = ["kimi", "qwen3-coder", "granite"]
OPENED = "a<think>{{ '\\n' }}"


def in_reasoning(codec, **options):
    return codec.prepare_chat(Chat([QUESTION], **options)).in_reasoning


@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        (CHATML, "<think>\nhm\n\nso\n</think>\n\nYes.\n", "hm\n\nso", "Yes.\n"),
        (CHATML, "\n<think>hm</think>\nYes.", "hm", "Yes."),
        (CHATML, "<think>\n\n</think>\n\nYes.", "", "Yes."),
        (CHATML, " \nYes, <think> is a tag.", "", " \nYes, <think> is a tag."),
        (CHATML, "<thin", "", "<thin"),
        (CHATML, "<think>cut </thi", "cut </thi", ""),
        (OPENED, "hm </think> Yes </think>", "hm", "Yes </think>"),
        (OPENED, "<think>\nhm</think>Yes.", "hm", "Yes."),
        (OPENED, "cut short\n", "cut short", ""),
        ("a<think></think>", "\nYes.", "", "Yes."),
    ],
)
def test_reasoning_is_told_from_content(template, text, reasoning, content):
    assert read(codec_with(template), text, ended=False) == Answer(content, reasoning=reasoning)


def test_stop_strings_apply_only_after_reasoning():
    answer = read(codec_with(OPENED), "a. b\n</think>\n\nc. d", stops=[".", "\n", "think"])
    assert answer == Answer("c", reasoning="a. b")


def test_every_limit_gives_a_beginning_of_the_whole_answer():
    codec = codec_with(OPENED)
    tokens, prompt = codec.encode("文 🚀</think>é文a文b🚀"), codec.prepare_chat(Chat([QUESTION]))
    contents = []
    for limit in range(len(tokens) + 1):
        stream = codec.chat_stream(prompt, ["文b"])
        parts = [part for token in tokens[:limit] for part in stream.push(token)] + stream.finish(cut_short=True)
        contents.append(("".join(part.text for part in parts), stream.stopped))
    texts = ["", "文", "文 🚀", "文 🚀é", "文 🚀é文", "文 🚀é文a", "文 🚀é文a文"]
    assert [*dict.fromkeys(contents)] == [*((text, None) for text in texts), ("文 🚀é文a", "文b")]


@pytest.mark.parametrize("name", SIGNATURES)
def test_force_think_opens_one_block_unless_the_request_declines(name):
    codec = published(name, force_think=True)
    text = prompt_text(codec, [QUESTION])
    assert (text.count("<think>"), text.count("</think>")) == (1, 0)
    assert codec.can_reason
    assert in_reasoning(codec)
    assert not in_reasoning(codec, thinking=False)


@pytest.mark.parametrize(
    ("template", "force", "prompt", "opened"),
    [
        ("a", False, "a", False),
        (OPENED, False, "a<think>\n", True),
        ("a<think></think>", False, "a<think></think>", False),
        ("a<think>", True, "a<think>", True),
        ("a<think> </think> ", True, "a<think>\n", True),
        ("<think>a", True, "<think>a<think>\n", True),
    ],
)
def test_a_prompt_knows_whether_it_ends_in_a_block(template, force, prompt, opened):
    codec = codec_with(template, force)
    assert (prompt_text(codec, [QUESTION]), in_reasoning(codec)) == (prompt, opened)


@pytest.mark.parametrize("name", REASONERS)
def test_one_switch_turns_reasoning_off_and_on(name):
    codec = published(name)
    assert codec.can_reason
    assert prompt_text(codec, [QUESTION], thinking=False).rstrip().endswith("</think>")
    assert "</think>" not in prompt_text(codec, [QUESTION], thinking=True)
    assert not in_reasoning(codec, template_variables={"enable_thinking": False}, thinking_budget=5)


@pytest.mark.parametrize("name", REASONERS)
@pytest.mark.parametrize("steering", [{"schema": {}}, {"thinking_budget": 5}])
def test_a_grammar_or_a_budget_opens_the_block_that_the_model_would(name, steering):
    codec = published(name)
    assert in_reasoning(codec, **steering) == (name != "deepseek-v3.1")
    assert in_reasoning(codec, thinking=True, **steering)
    assert not in_reasoning(codec, thinking=False, **steering)
    assert in_reasoning(codec) == (name == "deepseek-r1")


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("thinking", [True, False])
def test_a_model_that_cannot_reason_ignores_the_switch(name, thinking):
    codec = published(name)
    assert not codec.can_reason
    assert "<think>" not in prompt_text(codec, [QUESTION], thinking=thinking, thinking_budget=5, schema={})


def test_a_template_without_a_switch_has_its_block_closed():
    assert prompt_text(codec_with(OPENED), [QUESTION], thinking=False) == "a<think>\n\n</think>\n\n"
    unprompted = codec_with("{{ messages[0].content.split('</think>')[-1] }}")
    assert prompt_text(unprompted, [QUESTION], thinking=False) == "Well?<think>\n\n</think>\n\n"
    assert prompt_text(unprompted, [QUESTION], schema={}) == "Well?<think>\n"


def test_an_instruct_model_with_its_reasoning_siblings_template_does_not_reason():
    assert not codec_with(CHATML.replace("m.content", "m.content.split('</think>')[-1]")).can_reason


def test_earlier_reasoning_reaches_the_template():
    codec = codec_with("{{ messages[1].reasoning_content }}")
    assert prompt_text(codec, [QUESTION, Message("assistant", "a", "hm"), QUESTION]) == "hm"
