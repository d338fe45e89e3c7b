import json
import re

import pytest

from ktray.chat.codec import load_codec
from ktray.chat.conversation import Chat, Message, ToolCall
from ktray.chat.errors import TextError
from ktray.chat.formats import FORMATS, detect_format
from tests.chat.chats import (
    CHATML,
    QUESTION,
    TOOLS,
    WEATHER,
    Answer,
    codec_with,
    prompt_text,
    published,
    read,
    read_tokens,
    stand_in,
)
from tests.chat.files import byte_tokenizer, write_folder
from tests.chat.test_grammars import accepts

SYSTEM = Message("system", "Be brief.")
every_format = pytest.mark.parametrize("name", FORMATS)
both_kinds = pytest.mark.parametrize("model", [published, stand_in])


def calling(*cities, content=""):
    calls = [ToolCall(f"id-{city}", "weather", json.dumps({"city": city})) for city in cities]
    return Message("assistant", content, tool_calls=calls)


def result(city):
    return Message("tool", f"rain in {city}", tool_call_id=f"id-{city}")


def assert_in_order(text, *words):
    assert [text.count(word) for word in words] == [1] * len(words)
    assert sorted(words, key=text.index) == [*words]


@every_format
@both_kinds
def test_each_template_has_its_format(name, model):
    assert detect_format(model(name).template_source) is FORMATS[name]


@every_format
@both_kinds
@pytest.mark.parametrize("messages", [[QUESTION], [SYSTEM, QUESTION]])
def test_tools_and_their_schemas_reach_the_prompt_once(name, model, messages):
    text = prompt_text(model(name), messages, TOOLS)
    assert_in_order(text, "weather", "The forecast for a city", "In its own tongue", "write_file", "clock", "Well?")
    assert "integer" in text
    assert prompt_text(model(name), messages, TOOLS, tool_choice="none") == prompt_text(model(name), messages)


@every_format
@both_kinds
def test_what_is_parsed_renders_back(name, model):
    codec = model(name)
    calls = [("write_file", {"text": 'é "<a>"\n', "lines": [1, 2.5]}), ("weather", {"city": "Oslo", "days": 2})]
    written = FORMATS[name].layout.render(calls)
    answer = read(codec, f"Wait.\n{written}", TOOLS, thinking=False)
    parsed = [ToolCall("", tool, json.dumps(arguments)) for tool, arguments in answer.calls]
    turn = [Message("assistant", answer.content, tool_calls=parsed), Message("tool", "one"), Message("tool", "two")]
    text = prompt_text(codec, [QUESTION, calling("Bern"), result("Bern"), *turn], TOOLS)
    later = (
        text.partition("rain in Bern")[2].replace("file:1<", "file:0<").replace("weather:2<", "weather:1<")
    )  # Kimi counts on
    assert_in_order(later, "Wait.", written, "one", "two")


@every_format
def test_results_follow_the_order_of_their_calls(name):
    late = Message("system", "Hurry.")
    messages = [QUESTION, calling("Oslo", "Bern"), result("Lima"), result("Bern"), late, result("Oslo")]
    text = prompt_text(published(name), messages, TOOLS)
    assert_in_order(text, "rain in Oslo", "rain in Bern", "rain in Lima", "Hurry.")


def test_results_without_ids_are_matched_by_name():
    calls = Message("assistant", tool_calls=[ToolCall("", "weather", "{}"), ToolCall("", "clock", "{}")])
    results = [Message("tool", "noon", name="clock"), Message("tool", "rain", name="weather")]
    assert_in_order(prompt_text(stand_in("hermes"), [QUESTION, calls, *results], TOOLS), "rain", "noon")


@every_format
@pytest.mark.parametrize("arguments", ['{"city": "Os', "", "[1]"])
def test_a_call_that_was_cut_short_does_not_end_the_conversation(name, arguments):
    call = Message("assistant", tool_calls=[ToolCall("a", "weather", arguments)])
    text = prompt_text(published(name), [QUESTION, call, Message("tool", "bad call")], TOOLS)
    assert FORMATS[name].layout.render([("weather", {})]) in text


@pytest.mark.parametrize("has_think_tokens", [True, False])
def test_a_think_tag_in_an_argument_does_not_cut_the_call_off(has_think_tokens, tmp_path):
    codec = published("deepseek-r1")
    if not has_think_tokens:
        write_folder(tmp_path, byte_tokenizer(), chat_template=codec.template_source)
        codec = load_codec(tmp_path)
    text = prompt_text(codec, [QUESTION, calling("a</think>b", content="Wait."), QUESTION], TOOLS)
    assert_in_order(text, "Wait.", r'{"city": "a<\/think>b"}')


@pytest.mark.parametrize(
    "arguments", ["c.function.arguments", "c.function.arguments | tojson", "'' + c.function.arguments"]
)
def test_arguments_take_the_form_that_the_template_needs(arguments):
    calls = (
        f"{{% for c in m.tool_calls %}}<|tool_calls_section_begin|>{{{{ c.id }}}} {{{{ {arguments} }}}}{{% endfor %}}"
    )
    source = f"{{% for m in messages %}}{{{{ m.tool_call_id }}}}{{{{ m.content }}}}{calls}{{% endfor %}}"
    source = source.replace("c.id", "c.function.name ~ ' ' ~ c.id")
    text = prompt_text(codec_with(source), [QUESTION, calling("Oslo"), result("Oslo")])
    assert text.endswith('weather functions.weather:0 {"city": "Oslo"}functions.weather:0rain in Oslo')


def test_a_template_with_an_unknown_syntax_is_given_the_fallback():
    codec = codec_with("{% if tools %}[TOOLS]{{ tools | tojson }}{% endif %}" + CHATML)
    text = prompt_text(codec, [QUESTION, calling("Oslo"), result("Oslo")], [WEATHER])
    assert "[TOOLS]" not in text
    assert_in_order(text, "<tools>", '{"name": "weather", "arguments"', "<tool_response>\nrain in Oslo")


@every_format
@both_kinds
@pytest.mark.parametrize("thinking", [None, True, False])
def test_each_of_five_prompts_extends_the_last(name, model, thinking):
    additions = [
        [SYSTEM, Message("system", "Be kind."), QUESTION, Message("system", "Note 1.")],
        [calling("Oslo", "Bern", content="Wait."), result("Bern"), result("Oslo")],
        [calling("Lima"), result("Lima"), Message("system", "Note 2.")],
        [Message("assistant", "Wet."), Message("system", "Note 3."), Message("user", "Sure?")],
        [Message("assistant", "Very."), Message("user", "Thanks.")],
    ]
    messages, last = [], ""
    for addition in additions:
        messages += addition
        text = prompt_text(model(name), messages, TOOLS, thinking=thinking)
        assert text.startswith(re.sub(r"\s*<think>\s*(</think>\s*)?\Z", "", last))
        last = text
    words = [
        "Be brief.\n\nBe kind.",
        "Well?",
        "Note 1.",
        "Wait.",
        "rain in Lima",
        "Note 2.",
        "Wet.",
        "Note 3.",
        "Sure?",
    ]
    assert_in_order(last, *words)


def test_a_template_that_wants_only_user_and_assistant_in_turns_gets_them():
    codec = codec_with(
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('no') }}"
        "{% endif %}[{{ m.content }}]{% endfor %}"
    )
    a, b = Message("assistant", "a"), Message("assistant", "b")
    text = prompt_text(codec, [SYSTEM, QUESTION, a, b, QUESTION, SYSTEM])
    assert text == "[Be brief.\n\nWell?][a\n\nb][Well?\n\nBe brief.]"
    assert prompt_text(codec, [a, QUESTION]) == "[][a][Well?]"
    assert "rain in Oslo" in prompt_text(codec, [QUESTION, calling("Oslo"), result("Oslo"), QUESTION], TOOLS)


@every_format
def test_a_continued_message_ends_the_prompt(name):
    codec = published(name, force_think=True)
    chat = Chat([QUESTION, Message("assistant", " It is\n")], continues=True)
    assert prompt_text(codec, chat.messages, continues=True).endswith(" It is\n")
    assert read_tokens(codec, codec.prepare_chat(chat), codec.encode(" <think>")) == Answer(" <think>")
    assert prompt_text(codec, [QUESTION, Message("assistant")], continues=True) == prompt_text(codec, [QUESTION])


@every_format
def test_reasoning_can_be_continued(name):
    codec, messages = published(name), [QUESTION, Message("assistant", "<think>\nSo")]
    assert prompt_text(codec, messages, continues=True).count("think>") == 1
    prompt = codec.prepare_chat(Chat(messages, continues=True))
    assert prompt.in_reasoning
    assert read_tokens(codec, prompt, codec.encode(" yes</think>Yes")) == Answer("Yes", reasoning=" yes")


def test_only_the_assistant_can_be_continued():
    with pytest.raises(TextError, match="continued") as refusal:
        stand_in("hermes").prepare_chat(Chat([QUESTION], continues=True))
    assert refusal.value.field == "messages"


def kimi_template(call_id):
    return (
        "{% for m in messages %}{% if m.tool_call_id %}## {{ m.tool_call_id }} {% endif %}{{ m.content }}"
        f"{{% for c in m.tool_calls %}}<|tool_calls_section_begin|>{{{{ {call_id} }}}} "
        "{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("call_id", "second"), [("c.id", 1), ("'functions.' ~ c.function.name ~ ':' ~ loop.index0", 0)]
)
def test_a_template_that_prints_only_ids_gets_the_same_id_for_a_call_and_its_result(call_id, second):
    messages = [QUESTION, calling("Oslo"), result("Oslo"), calling("Bern"), result("Bern")]
    turn = '<|tool_calls_section_begin|>functions.weather:{0} {{"city": "{1}"}}## functions.weather:{0} rain in {1}'
    expected = "Well?" + turn.format(0, "Oslo") + turn.format(second, "Bern")
    assert prompt_text(codec_with(kimi_template(call_id)), messages) == expected


def test_a_result_whose_id_matches_no_call_still_gets_one_of_the_models_form():
    text = prompt_text(codec_with(kimi_template("c.id")), [QUESTION, calling("Oslo"), result("Bern"), result("Lima")])
    assert text.endswith("## functions.weather:0 rain in Bern## functions.unknown:1 rain in Lima")


@pytest.mark.parametrize("needs", ["{% for tool in tools %}{% endfor %}", "{% set _ = functions + datetime %}"])
def test_a_template_that_takes_its_variables_for_granted_gets_them(needs):
    assert prompt_text(codec_with(needs + CHATML), [SYSTEM, QUESTION]) == prompt_text(
        codec_with(CHATML), [SYSTEM, QUESTION]
    )


def test_glm_without_line_ends_is_rendered_enforced_and_read_without_them():
    codec = codec_with("{# <arg_key></arg_key><arg_value> #}" + CHATML)
    written = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>"
    assert written in prompt_text(codec, [QUESTION, calling("Oslo"), result("Oslo")], TOOLS)
    assert accepts(codec, written * 2, TOOLS, tool_choice="required")
    assert read(codec, written * 2, TOOLS) == Answer(calls=[("weather", {"city": "Oslo"})] * 2)


def test_continued_reasoning_replaces_a_lone_closing_tag():
    codec = codec_with("{{ messages[0].content }}</think>{{ messages[-1].content }}")
    assert prompt_text(codec, [QUESTION, Message("assistant", "<think>So")], continues=True) == "Well?<think>So"
