import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher

from ktray.chat.conversation import Chat, Message, Tool, ToolCall
from ktray.chat.errors import TextError
from ktray.chat.formats import FORMATS
from ktray.chat.grammar_tokenizer import grammar_tokenizer
from tests.chat.chats import CLOCK, QUESTION, TOOLS, WEATHER, prompt_text, published, read_tokens, stand_in

every_format = pytest.mark.parametrize("name", FORMATS)
OSLO, TIME = ("weather", {"city": "Oslo"}), ("clock", {})
EXACTING = [
    Tool(
        "book",
        parameters={
            "properties": {
                "seat": {"type": "string", "pattern": r"^\d[A-C]$"},
                "note": {"type": "string", "minLength": 2, "maxLength": 4},
                "class": {"enum": ["first", "1", 'a"b']},
                "bags": {"type": ["integer", "null"], "minimum": 1, "maximum": 3},
                "trip": {"$ref": "#/definitions/trip"},
            },
            "required": ["seat", "note", "class", "trip"],
            "definitions": {
                "trip": {
                    "type": "object",
                    "properties": {"return": {"type": "boolean"}, "then": {"$ref": "#/definitions/trip"}},
                    "additionalProperties": False,
                }
            },
        },
    ),
    Tool(
        "book.either",
        parameters={
            "anyOf": [
                {"properties": {key: {"const": value}}, "required": [key], "additionalProperties": False}
                for key, value in [("a", 1), ("b", "1")]
            ]
        },
    ),
]


def matcher(codec, grammar):
    return LLMatcher(grammar_tokenizer(codec.vocabulary, codec.end_tokens), grammar, log_level=0)


def accepts(codec, text, *tools, **options):
    state = matcher(codec, codec.prepare_chat(Chat([QUESTION], *tools, **options)).grammar)
    return state.consume_tokens(codec.encode(text)) and state.is_accepting()


def walk(codec, grammar, draw):
    """Now and then it prefers what closes a value, so that it ends."""
    state, tokens, wanted = matcher(codec, grammar), [], []
    closers = [codec.encode(text) for text in ('"', "}", "]", "</arg_value>", "\n</parameter>\n", "</s>")]
    while not tokens or tokens[-1] not in codec.end_tokens:
        allowed = [token for token, bias in enumerate(state.compute_logit_bias()) if bias]
        if not wanted and draw.random() < 0.3:
            wanted = [*draw.choice(closers)]
        if not wanted or wanted[0] not in allowed:
            wanted = [draw.choice(allowed)]
        tokens.append(wanted.pop(0))
        assert state.consume_token(tokens[-1]), state.get_error()
    return tokens


@every_format
def test_a_grammar_accepts_its_templates_own_rendering(name):
    codec, layout = published(name), FORMATS[name].layout
    arguments = {"text": 'a "<b>"\né', "append": True, "owner": None, "lines": [1, 2.5]}
    calls = [ToolCall("a", "write_file", json.dumps(arguments)), ToolCall("b", "clock", "{}")]
    text = prompt_text(codec, [QUESTION, Message("assistant", tool_calls=calls), QUESTION])
    ending = layout.after_arguments + layout.closing
    written = text[text.index(layout.opening + layout.before_name) : text.rindex(ending) + len(ending)]
    assert accepts(codec, written, TOOLS, tool_choice="required")
    assert accepts(codec, f"\n\n{written}", TOOLS, tool_choice="required")


@every_format
def test_random_walks_are_calls_whose_arguments_validate(name):
    codec, draw, tools = stand_in(name), random.Random(0), {tool.name: tool for tool in [*TOOLS, *EXACTING]}
    prompt = codec.prepare_chat(Chat([QUESTION], [*tools.values()], "required"))
    called = set()
    for _ in range(40):
        answer = read_tokens(codec, prompt, walk(codec, prompt.grammar, draw))
        assert answer.calls
        assert not answer.content
        for tool, arguments in answer.calls:
            jsonschema.validate(arguments, {"type": "object", **tools[tool].parameters})
            called.add(tool)
    assert called == tools.keys()


def test_random_walks_under_a_schema_are_json_that_validates():
    codec, draw = stand_in("hermes"), random.Random(0)
    schema = {"type": "object", "additionalProperties": False, **EXACTING[0].parameters}
    prompt = codec.prepare_chat(Chat([QUESTION], schema=schema))
    assert prompt.grammar == codec.json_grammar(schema)
    for _ in range(40):
        jsonschema.validate(json.loads(read_tokens(codec, prompt, walk(codec, prompt.grammar, draw)).content), schema)


@every_format
def test_each_choice_of_tools_allows_what_it_says(name):
    codec, render = stand_in(name), FORMATS[name].layout.render
    texts = [render([OSLO]), render([TIME]), render([OSLO, TIME]), render([("weather", {})]), '{"a": 1}', "No <b."]

    def allowed(**options):
        return [index for index, text in enumerate(texts) if accepts(codec, text, TOOLS, **options)]

    assert codec.prepare_chat(Chat([QUESTION], TOOLS)).grammar is None
    assert allowed(tool_choice="required") == [0, 1, 2]
    assert allowed(tool_choice="required", parallel_calls=False, schema={}) == [0, 1]
    assert allowed(tool_choice=WEATHER) == [0]
    assert allowed(tool_choice="none", schema={"type": "object"}) == [4]
    assert allowed(schema={"type": "object"}) == [0, 1, 2, 4]


def test_a_long_limit_on_a_tagged_string_does_not_exhaust_the_lexer():
    codec, limited = stand_in("glm"), {"type": "string", "maxLength": 100_000}
    tools = [Tool("save", parameters={"properties": {"a": {"type": "string"}, "b": limited}})]
    state = matcher(codec, codec.prepare_chat(Chat([QUESTION], tools, "required")).grammar)
    for token in codec.encode(FORMATS["glm"].layout.render([("save", {"a": "x", "b": "y < z\n" * 100})])):
        assert state.compute_logit_bias()[token], state.get_error()
        state.consume_token(token)


def test_whitespace_is_bounded_whatever_the_schema_asks():
    codec, schema = stand_in("hermes"), {"x-guidance": {"whitespace_flexible": True}}
    assert accepts(codec, json.dumps({"a": [{"b": 1}]}, indent=4), schema=schema)
    for text in ["\n\n\n{}", "{\n\n}", "{\n" + " " * 40 + "}", "{}\n"]:
        assert not accepts(codec, text, schema=schema)


ODD = [
    ({"type": "array", "contains": {}}, "contains", [1]),
    ({"type": "string", "format": "colour"}, "colour", "red"),
    ({"type": "string", "pattern": "^(?!x)"}, "look-around", "red"),
    ({"type": "number", "maximum": 1e308}, "range", 1.5),
    ({"$ref": "http://127.0.0.1:9/schema.json"}, "none is fetched", 1),
    ({"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, "use anyOf", {"a": 1}),
    ({"type": "dict"}, "dict", {"a": 1}),
    ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable", 1),
]


@pytest.mark.parametrize(("schema", "cause", "value"), ODD)
def test_a_response_schema_that_cannot_be_enforced_is_refused(schema, cause, value):
    with pytest.raises(TextError, match=cause) as refusal:
        stand_in("hermes").prepare_chat(Chat([QUESTION], schema=schema))
    assert refusal.value.field == "schema"
    assert "%json" not in str(refusal.value)


@pytest.mark.parametrize("name", ["hermes", "glm"])
@pytest.mark.parametrize(("schema", "cause", "value"), ODD)
def test_a_tools_schema_is_enforced_as_far_as_it_can_be(name, schema, cause, value):
    tool = Tool("odd", parameters={"properties": {"a": schema}, "required": ["a"]})
    render = FORMATS[name].layout.render
    assert accepts(stand_in(name), render([("odd", {"a": value})]), [CLOCK], tool_choice=tool)
    assert not accepts(stand_in(name), render([("odd", {})]), [CLOCK], tool_choice=tool)


@pytest.mark.parametrize("name", ["hermes", "glm"])
@pytest.mark.parametrize(
    "parameters",
    [{"$ref": "#"}, {"properties": [1], "required": 2}, {"properties": {"a": {"type": {}}, "b": False, 'c\n"': 1}}],
)
def test_nonsense_for_parameters_still_gives_a_grammar(name, parameters):
    assert stand_in(name).prepare_chat(Chat([QUESTION], [Tool("odd", parameters=parameters)], "required")).grammar


def test_a_schema_whose_references_multiply_is_refused():
    wide = {"properties": {f"p{index}": {"type": "string"} for index in range(100)}, "anyOf": [{}] * 200}
    with pytest.raises(TextError, match="too large"):
        stand_in("glm").prepare_chat(Chat([QUESTION], [Tool("wide", parameters=wide)], "required"))


@pytest.mark.parametrize(
    ("options", "field"), [({"tool_choice": "required"}, "tools"), ({"schema": {}, "continues": True}, "schema")]
)
def test_a_request_that_no_answer_could_meet_is_refused(options, field):
    with pytest.raises(TextError) as refusal:
        stand_in("hermes").prepare_chat(Chat([QUESTION, Message("assistant", "{")], **options))
    assert refusal.value.field == field
