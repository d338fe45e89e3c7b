"""Calls in reasoning and in code: which are real, and which are drafts or examples."""

import pytest

from ktray.chat.conversation import Chat, Message
from ktray.chat.formats import FORMATS
from tests.chat.chats import QUESTION, TOOLS, Answer, read, read_tokens, stand_in
from tests.chat.test_calls import CALLS, OSLO, WRITTEN, every_format, parse


def answer_to(name, text, **options):
    """It is the same for any chunks."""
    assert parse(name, [text]) == parse(name, text)
    return read(stand_in(name), text, TOOLS, **options)


@every_format
@pytest.mark.parametrize("ending", ["", "\n", "</think>", "\n</think>\n\n"])
def test_calls_that_end_the_answer_are_real_although_reasoning_is_open(name, ending):
    assert answer_to(name, f"<think>\nhm\n{WRITTEN[name]}{ending}") == Answer(calls=CALLS, reasoning="hm")


@every_format
def test_reasoning_may_end_between_the_tags_of_a_call(name):
    opener = FORMATS[name].openers[0]
    text = WRITTEN[name].replace(opener, f"{opener}\n</think>\n", 1)
    assert answer_to(name, f"<think>hm{text}") == Answer(calls=CALLS, reasoning="hm")


@every_format
@pytest.mark.parametrize(
    ("after", "content"), [(" but no.</think>Dry.", "Dry."), ("</think>Dry.", "Dry."), (" or", "")]
)
def test_a_draft_stays_in_the_reasoning(name, after, content):
    answer = answer_to(name, f"<think>Perhaps {WRITTEN[name]}{after}")
    assert (answer.calls, answer.content) == ([], content)
    assert "Oslo" in answer.reasoning


@every_format
@pytest.mark.parametrize("between", ["</think>", " is too much.\n", "{opener}</think>"])
def test_only_the_call_after_a_draft_is_made(name, between):
    text = WRITTEN[name] + between.format(opener=FORMATS[name].openers[0]) + FORMATS[name].layout.render([OSLO])
    answer = answer_to(name, f"<think>{text}")
    assert (answer.calls, answer.content) == ([OSLO], "")


@every_format
def test_no_call_comes_from_reasoning_that_a_limit_or_a_budget_cut(name):
    assert not answer_to(name, f"<think>{WRITTEN[name]}", ended=False).calls
    assert not answer_to(name, "<think>" + FORMATS[name].layout.render([OSLO]).replace("Oslo", "Os</think>lo")).calls


@every_format
def test_reasoning_streams_on_after_a_draft(name):
    codec = stand_in(name)
    stream = codec.chat_stream(codec.prepare_chat(Chat([QUESTION], TOOLS)))
    parts = [part for token in codec.encode(f"<think>{WRITTEN[name]}\nNo, wait") for part in stream.push(token)]
    assert "".join(part.text for part in parts).endswith("No, wait")


@every_format
@pytest.mark.parametrize(
    "text",
    [
        "Like this:\n```\n{}\n```\nI ran nothing.",
        "Like this:\n\n~~~xml\n{}\n~~~",
        "Like this: ```xml\n{}\n```",
        "Like this:\n```\n{}\n``` I ran nothing.",
        "Like this\n~~~~\n{}\n~~~~",
        "Form\n~~~~\n```\n{}\n```",
        "See:\n```py\nx = 1 # ```\n```\nLike this:\n```\n{}\n```",
        "See:\n```py\nx = 1```\nLike this:\n```\n{}\n```",
        "Like `{0}` or `{0}`. I ran nothing.",
        "Like `{0}\n{0}`. I ran nothing.",
        "A stray ` and then `{}`.",
        "```\n{}\n```\nThat is the form.",
        "1. A list:\n   ````\n   ```\n   {}\n   ```\n   ````",
        "Nested:\n```md\n```py\nx\n```\n{}\n```",
        "```python\nexample = '''\n{}\n'''\n```",
        "Write `{}` for that.",
        "Write `{}`",
    ],
)
def test_an_example_in_code_is_content(name, text):
    text = text.format(WRITTEN[name])
    assert answer_to(name, text) == Answer(text)


@every_format
@pytest.mark.parametrize(
    "text",
    [
        "```xml\n{}\n```",
        "See:\n```py\nx = 1\n```\n{}\nDone.",
        "See:\n```py\nx = 1\n```{}",
        "See:\n```py\nx = 1```\n{}",
        "Never closed:\n```py\nx = 1\n{}",
        "A stray ` and `x`: {}",
        "I will use <tool_call> now.\n{}",
        "I use the <tool_call> tag.\n{}\nDone.",
        "Press the ` key. {}\nDone.",
        "Summary\n~~~~~~~\n{}",
        "Summary\n~~~~~~~\n{}\nThen:\n```sh\nls\n```",
        "Here\n```python\nfence = 1 # ```\nx=1\n```\n{}\nDone.",
        "Here\n```diff\n+ ```\n+ foo\n```\n{}",
        "I'll list it.\n```xml\n{}",
        "The form is `{0}`. Now for real: {0}\nDone.",
    ],
)
def test_a_call_outside_code_or_alone_in_it_is_real(name, text):
    assert answer_to(name, text.format(WRITTEN[name])).calls == CALLS


@every_format
def test_a_limit_may_have_cut_off_the_end_of_an_examples_fence(name):
    text = f"Like this:\n```xml\n{WRITTEN[name]}"
    assert answer_to(name, text, ended=False) == Answer(text)


@every_format
def test_a_fence_in_a_value_closes_no_code_around_the_call(name):
    calls = [OSLO, ("write_file", {"text": "```\nx\n```"}), OSLO]
    text = "So:\n```\n" + "\nand\n".join(FORMATS[name].layout.render([call]) for call in calls)
    assert answer_to(name, text).calls == calls
    assert answer_to(name, f"{text}\n```") == Answer(f"{text}\n```")


@every_format
def test_content_streams_on_after_an_example(name):
    codec = stand_in(name)
    stream = codec.chat_stream(codec.prepare_chat(Chat([QUESTION], TOOLS)))
    text = f"So:\n```\n{WRITTEN[name]}\n```\nThat is"
    assert "".join(part.text for token in codec.encode(text) for part in stream.push(token)) == text


@pytest.mark.parametrize("name", ["glm", "qwen3-coder"])
def test_a_call_quoted_in_one_whose_head_is_lost_is_not_made(name):
    text = FORMATS[name].layout.render([("write_file", {"text": f"Write\n{WRITTEN[name]}\nfor that."})])
    assert not answer_to(name, text.replace("write_file", "", 1)).calls


@every_format
def test_a_real_call_may_follow_an_example_and_hold_a_fence(name):
    example, real = f"So:\n```\n{WRITTEN[name]}\n```", [("write_file", {"text": "```\nopen"}), OSLO]
    assert answer_to(name, f"{example}\n{FORMATS[name].layout.render(real)}") == Answer(example, real)


def test_a_continued_message_may_have_opened_the_fence():
    codec = stand_in("hermes")
    prompt = codec.prepare_chat(Chat([QUESTION, Message("assistant", "So:\n```\n")], TOOLS, continues=True))
    text = f"{WRITTEN['hermes']}\n```"
    assert read_tokens(codec, prompt, codec.encode(f"{text}</s>")) == Answer(text)


@pytest.mark.parametrize("name", ["hermes", "glm", "qwen3-coder"])
def test_a_doubled_closing_tag_costs_no_call(name):
    text = WRITTEN[name].replace("</tool_call>", "</tool_call></tool_call>") + "\nDone."
    assert answer_to(name, text).calls == CALLS


@pytest.mark.parametrize("name", ["glm", "qwen3-coder"])
@pytest.mark.parametrize("before", ["", "<think>", "I use <tool_call> now.\n", "So:\n```xml\n"])
def test_a_call_quoted_in_a_value_that_breaks_off_is_not_made(name, before):
    outer = FORMATS[name].layout.render([("write_file", {"text": "$"})]).partition("$")[0]
    calls = answer_to(name, before + outer + WRITTEN[name]).calls
    assert not any(isinstance(arguments, dict) for _, arguments in calls)
