"""Schemas as Pydantic and zod write them. Random walks through their grammars must end, and must validate."""

import enum
import json
import random
import uuid
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest

from ktray.chat.conversation import Chat, Tool
from ktray.chat.errors import TextError
from tests.chat.chats import QUESTION, read_tokens, stand_in
from tests.chat.test_grammars import accepts, walk

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
Digit = Annotated[int, pydantic.Field(ge=0, le=9)]
Colour = enum.StrEnum("Colour", ["red", "green"])
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def answers(schema, count=12):
    codec, draw = stand_in("hermes"), random.Random(0)
    prompt = codec.prepare_chat(Chat([QUESTION], schema=schema))
    return [read_tokens(codec, prompt, walk(codec, prompt.grammar, draw)).content for _ in range(count)]


def closed(**keywords):
    return {"type": "object", "additionalProperties": False, **keywords}


def record(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": DIGIT, **keywords}


@pytest.mark.parametrize(
    "kind",
    [
        pydantic.UUID1,
        pydantic.UUID4,
        Path,
        pydantic.SecretStr,
        pydantic.Base64Bytes,
        pydantic.IPvAnyAddress,
        dict[Colour, Digit],
        dict[uuid.UUID, Digit],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], Digit],
    ],
    ids=str,
)
def test_pydantic_takes_every_answer_to_its_own_schema(kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = answers(adapter.json_schema())
    for text in texts:
        adapter.validate_json(text)
    assert len({*texts}) > 3


@pytest.mark.parametrize(
    "schema",
    [
        record({"type": "string"}),
        record({"type": "string", "pattern": "^[a-c]{2}$"}),
        record({"type": "string", "enum": ["a", "b"]}, required=["a", "b"]),
        record({"anyOf": [{"const": "a"}, {"const": "b"}]}),
        record({"pattern": "^(a|b)$"}, required=["a", "b"]),
        {"type": "string", "format": "nanoid", "pattern": "^[a-zA-Z0-9_-]{21}$"},
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 12},
        closed(properties={"name": DIGIT}, required=["name"], patternProperties={"^name$": {"minimum": 5}}),
        closed(properties={"a": DIGIT, "b": DIGIT}, patternProperties={"^(a|b)$": {}}),
        closed(required=["é"], patternProperties={"^é$": DIGIT}),
        closed(properties={"a": DIGIT}, patternProperties={"^[ab]$": DIGIT}),
        {"allOf": [{"properties": {"a": DIGIT}, "required": ["a"]}, closed(patternProperties={"^a$": {}})]},
        closed(properties={"format": DIGIT, "propertyNames": {"const": {"uniqueItems": 1, "format": "path"}}}),
    ],
    ids=lambda schema: json.dumps(schema)[17:90],
)
def test_no_walk_meets_a_dead_end_or_breaks_the_schema(schema):
    for text in answers(schema):
        jsonschema.validate(json.loads(text), schema)


def test_a_records_names_are_neither_narrowed_nor_widened():
    def allowed(schema):
        texts = ["{}", '{"a": 1}', '{"b": 1}', '{"a": 1, "abc": 2}', '{"a": "x"}', r'{"\u0061": "x"}']
        return [index for index, text in enumerate(texts) if accepts(stand_in("hermes"), text, schema=schema)]

    assert allowed(record({"type": "string"})) == [0, 1, 2, 3]
    assert allowed(record({"pattern": "^a"})) == [0, 1, 3]
    assert allowed(record({"enum": ["a", "b"]})) == allowed(record({"maxLength": 1})) == [0, 1, 2]
    assert allowed({"type": "object", "patternProperties": {"^a": DIGIT}}) == [0, 1, 2, 3]


def test_a_forced_call_meets_no_dead_end_either():
    codec, draw = stand_in("hermes"), random.Random(0)
    tool = Tool("name", parameters=closed(properties={"a": DIGIT}, required=["a"], patternProperties={"^a$": {}}))
    prompt = codec.prepare_chat(Chat([QUESTION], [tool], tool))
    for _ in range(12):
        ((_, arguments),) = read_tokens(codec, prompt, walk(codec, prompt.grammar, draw)).calls
        jsonschema.validate(arguments, tool.parameters)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (record({"pattern": "^a", "maxLength": 3}), "propertyNames"),
        (record({"not": {"const": "a"}}), "propertyNames"),
        ({"$id": "urn:a", "uniqueItems": True, "items": {"$ref": "urn:a"}}, "uniqueItems"),
        ({"patternProperties": {f"^{index}$": {} for index in range(201)}}, "200 patternProperties"),
    ],
)
def test_what_has_no_rewrite_is_still_refused_by_name(schema, cause):
    with pytest.raises(TextError, match=cause):
        stand_in("hermes").json_grammar(schema)


def test_patterns_for_names_are_bounded_for_a_whole_request():
    def patterned(num_names, num_patterns):
        names = {f"n{index}": {} for index in range(num_names)}
        return closed(properties=names, patternProperties={f"^p{index}_[a-z]$": {} for index in range(num_patterns)})

    def grammar(schema, num_tools, name="hermes"):
        tools = [Tool(f"tool{index}", parameters=schema) for index in range(num_tools)]
        return stand_in(name).prepare_chat(Chat([QUESTION], tools, "required")).grammar

    assert "patternProperties" in grammar(patterned(3, 1), 250)
    assert "patternProperties" in grammar(patterned(400, 60), 1)
    with pytest.raises(TextError, match="120,000 in all"):
        grammar(patterned(400, 60), 300)
    shared = {"properties": {f"a{index}": {"$ref": "#/$defs/a"} for index in range(20)}}
    with pytest.raises(TextError, match="120,000 in all"):  # Between tags, each parameter has its own copy.
        grammar({**shared, "$defs": {"a": patterned(150, 60)}}, 1, "glm")
    with pytest.raises(TextError, match="120,000"):
        stand_in("hermes").json_grammar({**patterned(0, 100), "required": ["n" * 40_000]})
