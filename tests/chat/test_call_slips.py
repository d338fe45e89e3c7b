"""A property of every format: whatever one slip a model makes, no complete call has a wrong value."""

import json
import random
import re

import pytest

from ktray.chat.answer_parser import AnswerParser
from ktray.chat.conversation import Tool
from ktray.chat.formats import FORMATS
from ktray.chat.prompt import ChatPrompt
from tests.chat.chats import CLOCK, joined

TEXT = {"type": "string"}
PARAMETERS = {"path": TEXT, "text": TEXT, "note": TEXT, "size": {"type": "integer"}, "meta": {"type": "object"}}
TOOLS = [Tool("save", parameters={"properties": PARAMETERS, "required": ["path", "text"]}), CLOCK]
PLAIN = ["apples", "two words", " ", "\n", "12", "None", "it's", '"', '"}', '"}}', "\\", "\\n", "文🚀", "{", "]", ","]
MARKUP = [
    "<html>\n<b>x</b>\n</html>",
    '<beans>\n  <parameter name="port">80</parameter>\n</beans>',
    '<function>\n<parameter name="a">\n1\n</parameter>\n</function>\n',
    "usage: run <parameter>",
    "\n```\ncode\n```\n",
    "</think>",
]
TAG = re.compile(r"<function=\w+>|<parameter=\w+>|</?[\w|\uff5c\u2581]+>|```(?:json)?")


def awkward_text(draw, layout):
    """It may hold the format's own tags, each within a sentence or on its own line, and a whole call."""
    example = layout.render([draw.choice([("clock", {}), ("save", {"path": "example", "text": "example"})])])
    tag = draw.choice(TAG.findall(example))
    kinds = [PLAIN, MARKUP, [f"the {tag} tag", f"a\n{tag}\nb"], [f"Write\n{example}\nfor that."]]
    return "".join(draw.choice(kind) for kind in draw.choices(kinds, [6, 2, 2, 1], k=draw.randint(0, 3)))


def random_call(draw, layout):
    if draw.random() < 0.15:
        return "clock", {}
    optional = {
        "note": awkward_text(draw, layout),
        "meta": draw.choice([{}, {"a": [1, None], "b": {"c": awkward_text(draw, layout)}, "d": True}]),
        "size": draw.randint(-5, 500),
    }
    chosen = {key: value for key, value in optional.items() if draw.random() < 0.3}
    return "save", {"path": draw.choice(["a.txt", "b c.xml"]), "text": awkward_text(draw, layout), **chosen}


def structure(layout, calls):
    """The spans of the layout's tags and of JSON's punctuation, which are those that no string's text accounts for."""

    def blanked(value, is_escaped):
        if isinstance(value, dict):
            return {key: blanked(item, True) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        return "x" * len(json.dumps(value, ensure_ascii=False)[1:-1] if is_escaped else value)

    blank = [(name, {key: blanked(item, not layout.tags) for key, item in values.items()}) for name, values in calls]
    pattern = TAG if layout.tags else re.compile(rf'{TAG.pattern}|[][{{}}",]|:(?= )')
    return [match.span() for match in pattern.finditer(layout.render(blank))]


def damaged_tags(draw, text, spans):
    """A value's closing tag is misspelt, or is lost with the beginning of the next argument."""
    tags = [text[start:end] for start, end in spans]
    closers = [index for index, tag in enumerate(tags) if tag in ("</parameter>", "</arg_value>")]
    if not closers:
        return []
    index = draw.choice(closers)
    (start, end), (_, next_end), (closer, following) = spans[index], spans[index + 1], tags[index : index + 2]
    slips = [text[:start] + tag + text[end:] for tag in (closer.replace("/", ""), closer.replace(">", "=path>"))]
    if following == "<arg_key>":
        slips.append(text[:start] + "\n" + text[next_end:])
    elif following.startswith("<parameter="):
        keys = [following.replace("<", "</"), following.replace("=", ' name="').replace(">", '">')]
        slips += [text[:start] + key + text[next_end:] for key in keys]
        slips.append(text[: start - 1] + following + text[next_end + 1 :])
    return slips


def with_one_slip(draw, layout, calls):
    """Returns the text, and whether a limit cut it short."""
    text = layout.render(calls)
    spans = structure(layout, calls)
    start, end = draw.choice(spans)
    slips = [
        text[:start] + text[end:],  # a tag is dropped
        text[:start] + text[end:].removeprefix("\n"),  # with its line
        text[:end] + text[start:],  # or doubled
        text[: end - 1] + text[end:],  # or left open
    ]
    if layout.tags:
        slips += damaged_tags(draw, text, spans)
    else:
        slips.append(text.replace('\\"', '"', draw.choice([1, -1])))  # quotes are not escaped
        if text[start:end] != '"':
            slips.append(text[:end] + "}" + text[end:])  # a brace comes too early
    if draw.random() < 0.15:
        return text[: draw.randrange(len(text))], True
    return draw.choice(slips), False


def parse(name, text, cut_short, draw):
    parser, parts, start = AnswerParser(ChatPrompt([], tools=TOOLS), FORMATS[name], ()), [], 0
    while start < len(text):
        parts += parser.feed(text[start : (start := start + draw.choice([1, 3, 40]))])
    return joined(parts + parser.finish(cut_short))


def whole_calls(answer):
    return [call for call in answer.calls if isinstance(call[1], dict)]


@pytest.mark.parametrize("name", FORMATS)
def test_no_slip_gives_a_complete_call_with_a_wrong_value(name):
    layout, draw, mended = FORMATS[name].layout, random.Random(0), 0
    for _ in range(400 if layout.tags else 250):
        calls = [random_call(draw, layout) for _ in range(draw.randint(1, 3))]
        text, cut_short = with_one_slip(draw, layout, calls)
        answer = parse(name, text, cut_short, draw)
        assert answer == parse(name, text, cut_short, draw), text
        remaining = iter(calls)
        assert all(call in remaining for call in whole_calls(answer)), text
        mended += answer.calls == calls
    assert mended > 12


@pytest.mark.parametrize("name", FORMATS)
def test_without_a_slip_awkward_values_are_whole_or_absent(name):
    layout, draw, delivered = FORMATS[name].layout, random.Random(1), 0
    for _ in range(200):
        calls = [random_call(draw, layout) for _ in range(2)]
        found = whole_calls(parse(name, text := layout.render(calls), False, draw))
        assert found == calls[: len(found)], text
        delivered += found == calls
    assert delivered > 150 if layout.tags else delivered == 200


@pytest.mark.parametrize("name", ["hermes", "kimi"])
def test_backslashes_that_are_not_escaped_give_no_wrong_value(name):
    layout, draw, mended = FORMATS[name].layout, random.Random(2), 0
    with_unknown_escape = [r"C:\Users", r"re.match('\d+')", r"s.split(/\s/)", r"\alpha", r'"\."']
    others = [r"'C:\new'", r"D:\table", r"\\server", r"'\bx\b'", r'print("a\n")', r"\frac", "\n", "\n\t", " ", "x = 1"]
    for _ in range(300):
        pieces = [draw.choice(with_unknown_escape), *draw.choices(others, k=draw.randint(0, 3))]
        calls = [("save", {"path": "a", "text": " ".join(draw.sample(pieces, len(pieces)))})]
        found = whole_calls(parse(name, text := layout.render(calls).replace("\\\\", "\\"), False, draw))
        assert found in ([], calls), text
        mended += found == calls and "\n" in pieces
    assert mended > 5


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_prose_comes_first_an_example_is_not_made_and_a_real_call_is(name):
    layout, draw = FORMATS[name].layout, random.Random(3)
    example, real = layout.render([("save", {"path": "example", "text": "a\nb"})]), ("clock", {})
    prose = ["Title\n~~~~~\n", "A ` key. ", "The <tool_call> tag.\n", "```py\nx # ```\n```\n", "```py\nx```\n", "`x` "]
    examples = [f"Like `{example}`. ", f"So:\n```\n{example}\n```\n", f"So:\n~~~xml\n{example}\n~~~\n"]
    for _ in range(100):
        before = "".join(draw.choices(prose + examples, k=draw.randint(1, 4)))
        text = before + draw.choice(["", "Now:\n```xml\n"]) + layout.render([real]) + draw.choice(["", "\nDone."])
        assert parse(name, text, False, draw).calls == [real], text
