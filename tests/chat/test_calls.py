"""The parsers, on what models write."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ktray.chat.answer_parser import AnswerParser
from ktray.chat.conversation import CallArguments, Chat, Content, Tool
from ktray.chat.formats import FORMATS
from ktray.chat.prompt import ChatPrompt
from tests.chat.chats import QUESTION, TOOLS, Answer, deepseek, joined, published, read, stand_in

OSLO = ("weather", {"city": "Oslo", "days": 2})
CALLS = [OSLO, ("clock", {})]
WRITTEN = {
    "deepseek-r1": deepseek(
        '<tool calls begin><tool call begin>function<tool sep>weather\n```json\n{"city": "Oslo", "days": 2}\n```'
        "<tool call end>\n<tool call begin>function<tool sep>clock\n```json\n{}\n```<tool call end><tool calls end>"
    ),
    "deepseek-v3.1": deepseek(
        '<tool calls begin><tool call begin>weather<tool sep>{"city": "Oslo", "days": 2}<tool call end>'
        "<tool call begin>clock<tool sep>{}<tool call end><tool calls end>"
    ),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Oslo", "days": 2}<|tool_call_end|><|tool_call_begin|>functions.clock:1<|tool_call_argument_begin|>{}'
    "<|tool_call_end|><|tool_calls_section_end|>",
    "glm": "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>clock\n</tool_call>",
    "qwen3-coder": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "granite": '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}, '
    '{"name": "clock", "arguments": {}}]',
    "hermes": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
}
every_format = pytest.mark.parametrize("name", FORMATS)
repeatable = settings(derandomize=True, deadline=None, database=None, max_examples=60)

TEXTS = st.lists(st.sampled_from([*'a1 \n"\\<>/{}文🚀', "</", "null", "</think>", "<tool_call>"])).map("".join)
WRITES = st.fixed_dictionaries(
    {"text": TEXTS},
    optional={
        "append": st.booleans(),
        "owner": st.none() | TEXTS.filter(lambda text: text.strip() != "null"),
        "lines": st.lists(st.integers() | st.floats(allow_nan=False, allow_infinity=False), max_size=3),
    },
)


def parse(name, chunks, start="turn", cut_short=False):
    parser = AnswerParser(ChatPrompt([], start=start, tools=TOOLS), FORMATS[name], FORMATS[name].markers[::2])
    return joined([*(part for chunk in chunks for part in parser.feed(chunk)), *parser.finish(cut_short)])


def cut(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@every_format
def test_parallel_calls_follow_reasoning_and_content(name):
    text = f"<think>\nhm\n</think>\n\nLet me see.\n\n{WRITTEN[name]}\n"
    assert read(stand_in(name), text, TOOLS) == Answer("Let me see.", CALLS, "hm")
    assert FORMATS[name].layout.render(CALLS) == WRITTEN[name]


@every_format
@repeatable
@given(st.data(), st.lists(WRITES, min_size=1, max_size=3))
def test_any_arguments_are_read_back_wherever_the_text_is_cut(name, data, values):
    calls = [("write_file", arguments) for arguments in values]
    text = f"\n<think>a <b\n</think>\nc <d\n{FORMATS[name].layout.render(calls)}"
    assert parse(name, cut(data, text)) == parse(name, text) == Answer("c <d", calls, "a <b")


@every_format
@repeatable
@given(st.data(), st.sampled_from(["turn", "reasoning", "content"]), st.booleans())
def test_damaged_text_parses_the_same_wherever_it_is_cut(name, data, start, cut_short):
    text = data.draw(st.sampled_from(["", "<think> a</think>\n", "a </think> b "])) + WRITTEN[name]
    for _ in range(data.draw(st.integers(0, 3))):
        at, length = data.draw(st.integers(0, len(text))), data.draw(st.sampled_from([0, 1, 5, 500]))
        text = (
            text[:at] + data.draw(st.sampled_from(["", *' \n"\\<{[,x', *FORMATS[name].markers])) + text[at + length :]
        )
    whole = parse(name, [text], start, cut_short)
    assert parse(name, cut(data, text), start, cut_short) == parse(name, text, start, cut_short) == whole
    for _, arguments in whole.calls:  # an object, or an unfinished one that no client can take for the whole
        assert isinstance(arguments, dict) or arguments[:1] in ("", "{")


@every_format
def test_neither_an_end_token_nor_a_limit_completes_half_an_argument(name):
    text = WRITTEN[name].partition("lo")[0]
    assert read(stand_in(name), text, TOOLS) == Answer(calls=[("weather", '{"city": "Os')])
    assert read(stand_in(name), text, TOOLS, ended=False) == Answer(calls=[("weather", '{"city": "Os')])
    assert read(stand_in(name), FORMATS[name].layout.render([OSLO])[:-1], TOOLS, ended=False) == Answer(calls=[OSLO])


@every_format
@pytest.mark.parametrize("key", ["text", "owner"])
def test_a_long_string_streams(name, key):
    parser = AnswerParser(ChatPrompt([], tools=TOOLS), FORMATS[name], ())
    parser.feed(FORMATS[name].layout.render([("write_file", {key: "one two $"})]).partition("$")[0])
    assert parser.feed("three\t") == [CallArguments("three\\t")]


@every_format
def test_stop_strings_end_content_and_spare_calls(name):
    stops = ["\n", "Oslo", '"', "tool", "see. "]
    assert read(stand_in(name), f"Let me see.\n{WRITTEN[name]}", TOOLS, stops=stops) == Answer("Let me see.", CALLS)
    assert read(stand_in(name), f"In Oslo\n{WRITTEN[name]}", TOOLS, stops=stops) == Answer("In ")


@every_format
def test_one_call_is_kept_where_parallel_calls_are_off(name):
    assert read(stand_in(name), WRITTEN[name], TOOLS, parallel_calls=False) == Answer(calls=[OSLO])


@every_format
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS, "tool_choice": "none"}])
def test_nothing_is_a_call_without_tools_to_call(name, options):
    answer = read(stand_in(name), WRITTEN[name], **options)
    assert not answer.calls
    assert "Oslo" in answer.content
    assert not any(marker in answer.content for marker in FORMATS[name].markers)


@every_format
def test_stray_control_markers_stay_out_of_content_and_reasoning(name):
    markers = "".join(FORMATS[name].markers[::-1])
    assert read(stand_in(name), f"<think>a{markers}</think>b {markers}?!", TOOLS) == Answer("b ?!", reasoning="a")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. "),
        ("hermes", '<tool_call>\n{"name": 5, "arguments": {}}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "clock", "arguments": [1]}\n</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "clo'),
        ("hermes", '<tool_call>{"a": ' + "[" * 500),
        ("glm", "Use `<tool_call>` and `</tool_call>`."),
        ("glm", "<tool_call>weather\nOslo"),
        ("qwen3-coder", "<tool_call>\n<function=>\n</function>"),
        ("granite", '[{"name": "Marit", "arguments": {}}]'),
        ("granite", " [1] is a footnote."),
        ("kimi", "<|tool_call_begin|>functions.clock:0<|tool_call_argument_begin|>now<|tool_call_end|>"),
    ],
)
def test_what_is_no_call_loses_no_text(name, text):
    parser = AnswerParser(ChatPrompt([], tools=TOOLS), FORMATS[name], ())
    assert joined([*(part for character in text for part in parser.feed(character)), *parser.finish(False)]) == Answer(
        text
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"city":"Oslo","days":2},"name":"weather"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "parameters": {"city": "Oslo", "days": 2,}, "id": 1}'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}\n</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(json.dumps(OSLO[1]))}}}</tool_call>'),
        ("granite", '<tool_call>[{"arguments": {"city": "Oslo", "days": 2}, "name": "weather"}]'),
        ("granite", '<function_call>[{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}}]'),
        ("granite", '\n[{"name": "weather", "city": "Oslo", "days": 2}]'),
        ("granite", '{"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "days": 2}}}'),
        ("qwen3-coder", "<function=weather><parameter=city>Oslo</parameter><parameter=days> 2 </parameter></function>"),
        ("glm", WRITTEN["glm"].replace("\n", "").partition("</tool_call>")[0]),
        ("kimi", '<|tool_call_begin|> weather:12 <|tool_call_argument_begin|> {"city":"Oslo","days":2}'),
    ],
)
def test_the_liberties_that_models_take_are_understood(name, text):
    assert read(stand_in(name), text, TOOLS) == Answer(calls=[OSLO])


def test_broken_json_is_mended_or_else_left_unfinished():
    def answer(arguments):
        return read(stand_in("hermes"), f'<tool_call>{{"name": "other", "arguments": {arguments}}}</tool_call>', TOOLS)

    assert answer('{"a": "x\n\\d\\u0", "b": [None,]}').calls == [("other", {"a": "x\n\\d\\u0", "b": [None]})]
    assert answer('{"a": [1, oops]}') == Answer(", oops]}}", [("other", '{"a": [1')])
    assert answer('{"a": "rm /tmp/"my dir"/x"}').calls == [("other", '{"a": "rm /tmp/"')]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("text", "12", "12"),
        ("text", "\n  a\n", "\n  a\n"),
        ("text", "", ""),
        ("append", "True", True),
        ("append", "perhaps", "perhaps"),
        ("owner", "None", None),
        ("owner", "12", "12"),
        ("lines", "[1,\n 2.5]", [1, 2.5]),
        ("lines", "[NaN]", "[NaN]"),
        ("unknown", '{"a": 1}', {"a": 1}),
        ("unknown", "{a}", "{a}"),
    ],
)
def test_a_tagged_value_has_the_type_of_its_schema(key, text, value):
    written = f"<tool_call>\n<function=write_file>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert read(stand_in("qwen3-coder"), written, TOOLS).calls == [("write_file", {key: value})]


def test_half_a_surrogate_pair_stays_escaped():
    parser = AnswerParser(ChatPrompt([], tools=TOOLS), FORMATS["hermes"], ())
    _, arguments = parser.feed(r'<tool_call>{"arguments": {"a": "\ud83d"}, "name": "clock"}</tool_call>')
    assert arguments == CallArguments(r'{"a": "\ud83d"}')


def test_text_after_a_call_is_content():
    assert read(stand_in("hermes"), f"One.\n{WRITTEN['hermes']}\nTwo.\n", TOOLS) == Answer("One.\nTwo.\n", CALLS)


def test_json_under_a_schema_may_quote_a_call():
    text = json.dumps({"example": "<tool_call>clock</tool_call>"})
    assert read(stand_in("glm"), text, TOOLS, schema={}) == Answer(text)
    assert read(stand_in("glm"), f"\n{WRITTEN['glm']}", TOOLS, schema={}) == Answer(calls=CALLS)


def test_the_streams_of_one_prompt_are_independent():
    codec = stand_in("hermes")
    prompt = codec.prepare_chat(Chat([QUESTION], TOOLS))
    first, second = codec.chat_stream(prompt), codec.chat_stream(prompt)
    assert (first.push(*codec.encode("<tool_call>")), second.push(97)) == ([], [Content("a")])


def test_granites_own_tokens_are_read():
    assert read(published("granite"), WRITTEN["granite"], TOOLS) == Answer(calls=CALLS)


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "glm"])
def test_pythons_strings_are_mended(name):
    lines = ["it's", 'say "hi"', "'\"\\\n\x1b\U000e0001é"]
    text = FORMATS[name].layout.render([("write_file", {"lines": [0]})]).replace("[0]", repr([{"a": lines}]))
    assert parse(name, text).calls == [("write_file", {"lines": [{"a": lines}]})]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"text": "print("}")"}',
        '{"text": "print("}}")"}',
        '{"text": "a"}, "append": true}',
        '{"text": "a", "text": "b"}',
        '{"a": {"b": 1, "text": "c"}',
        '{"a": {"b": 1}, "c": 2}}',
    ],
)
@pytest.mark.parametrize("name", ["hermes", "granite", "kimi", "deepseek-r1"])
def test_json_that_may_not_end_where_it_seems_to_is_left_unfinished(name, arguments):
    text = FORMATS[name].layout.render([("write_file", {"x": 0}), OSLO]).replace('{"x": 0}', arguments)
    ((_, unfinished),) = parse(name, text).calls
    assert isinstance(unfinished, str)


@pytest.mark.parametrize("name", ["qwen3-coder", "glm"])
def test_a_tagged_value_may_quote_whole_calls(name):
    calls = [("write_file", {"text": f"Write:\n{WRITTEN[name]}\n", "append": True}), OSLO]
    assert parse(name, FORMATS[name].layout.render(calls)) == Answer(calls=calls)


@pytest.mark.parametrize("name", ["qwen3-coder", "glm"])
def test_a_tagged_value_that_holds_the_end_of_a_call_is_never_cut_there(name):
    layout = FORMATS[name].layout
    text = f"a{layout.tags.after_value}{layout.after_arguments}\nb"
    assert parse(name, layout.render([("write_file", {"text": text})])).calls == [("write_file", '{"text": "a')]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"dir C:\Users\me", r"dir C:\Users\me"),
        (r"grep \"\d\.\" a", r'grep "\d\." a'),
        (
            r"import re\n# Don't.\nif a:\n\tre.findall(r'\d+\.', s)\n",
            "import re\n# Don't.\nif a:\n\tre.findall(r'\\d+\\.', s)\n",
        ),
        (r"a = b / 2;\r\ns.split(/\s+/, \"x\");", 'a = b / 2;\r\ns.split(/\\s+/, "x");'),
        (r"dir C:\Users\new\table", None),
        (r"dir C:\new\*.txt", None),
        (r"copy \"C:\Users\a b\" C:\new", None),
        (r"\\server\share", None),
        (r"\alpha \neq \beta", None),
        (r"x = 1\nre.split('\s*\n', s)", None),
        (r"x = 1\nre.search('\bword\s', s)", None),
        (r"re.sub('\d', '', s)\nprint('a\n')", None),
    ],
)
def test_a_string_with_an_unknown_escape_is_delivered_only_if_it_has_one_reading(written, value):
    ((_, arguments),) = parse("hermes", WRITTEN["hermes"].replace("Oslo", written)).calls[:1]
    assert arguments == {"city": value, "days": 2} if value else isinstance(arguments, str)


@pytest.mark.parametrize(
    ("schema", "key", "is_whole"),
    [
        ({"properties": {"a": {}}}, "thought", True),
        ({}, "thought", True),
        ({"type": "object"}, "id", True),
        ({"properties": {"id": {}}}, "id", False),
        ({"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]}, "b", False),
        ({"properties": {"a": {}}}, "parameters", False),
        ({"properties": {"a": {}}, "additionalProperties": True}, "thought", False),
        ({"type": "object"}, "thought", False),
    ],
)
def test_a_key_beside_the_arguments_is_ignored_unless_it_may_be_one_of_them(schema, key, is_whole):
    text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': {'a': 1}, key: 'x'})}</tool_call>"
    calls = read(stand_in("hermes"), text, [Tool("f", parameters=schema)]).calls
    assert calls == [("f", {"a": 1} if is_whole else '{"a": 1')]


@pytest.mark.parametrize("key", ["city", "days"])  # one is required and the other is not
@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("qwen3-coder", "a\n</parameter=x>\n<parameter=KEY>\n1\n</parameter>"),
        ("qwen3-coder", "a<parameter=KEY>1\n</parameter>"),
        ("qwen3-coder", 'a\n<parameter name="KEY">\n1\n</parameter>'),
        ("qwen3-coder", "a\n</parameter=KEY>\n1\n</parameter>"),
        ("qwen3-coder", "a<parameter=KEY>\n\n</parameter>"),
        ("qwen3-coder", "a\n</parameter=KEY>\n</parameter>\n<parameter=y>\nb\n<parameter=KEY>\n1\n</parameter>"),
        ("qwen3-coder", "a\n<parameter>"),
        ("qwen3-coder", "a\n</param=x>"),
        ("glm", "a\nKEY</arg_key>\n<arg_value>1</arg_value>"),
    ],
)
def test_a_damaged_tag_does_not_become_part_of_a_value(name, body, key):
    layout = FORMATS[name].layout
    head = layout.render([("weather", {"x": "$"})]).partition("$")[0]
    ((_, arguments),) = parse(name, f"{head}{body.replace('KEY', key)}\n{layout.after_arguments}").calls
    assert isinstance(arguments, str)


@every_format
@pytest.mark.parametrize("line_end", ["\r\n", " \n"])
def test_the_layouts_line_ends_may_be_crlf_or_follow_a_space(name, line_end):
    text = WRITTEN[name].replace("\n", line_end).replace("Oslo ", "Oslo")
    assert parse(name, text).calls == CALLS
