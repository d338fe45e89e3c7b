"""Repeated items are left out of an answer's sets, and out of nothing else. `jsonschema` judges the results."""

import json
import random
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from ktray.api.unique_items import UniqueItems, sets_schema
from ktray.errors import RequestError
from tests.api.samples import ASK

SET = {"type": "array", "uniqueItems": True}


class Bag(pydantic.BaseModel):
    kind: Literal["bag"]
    items: list[int]


class Pack(pydantic.BaseModel):
    kind: Literal["pack"]
    items: set[int]
    inner: "dict[str, Pack] | None" = None


def filtered(schema, text, size=3):
    items = UniqueItems(sets_schema(schema))
    return "".join(items.push(text[at : at + size]) for at in range(0, len(text), size))


def random_value(draw, depth):
    scalars = [0, 1, 1.0, True, False, None, "1", 'a,"]', "\\", "é{:"]
    members = [random_value(draw, depth - 1) for _ in range(draw.randrange(4))] if depth else []
    named = dict(zip(draw.sample(["a", "],", '"'], 3), members, strict=False))
    return draw.choice([draw.choice(scalars), members, named]) if depth else draw.choice(scalars)


def without_repeats(value):
    if isinstance(value, dict):
        return {name: without_repeats(item) for name, item in value.items()}
    kept = []
    for item in map(without_repeats, value) if isinstance(value, list) else ():
        kept += [item] * jsonschema.Draft202012Validator(SET).is_valid([*kept, item])
    return kept if isinstance(value, list) else value


def test_each_set_keeps_the_first_of_its_equal_items_at_any_depth():
    draw, changed = random.Random(0), 0
    everywhere = {"uniqueItems": True, "items": {"$ref": "#"}, "additionalProperties": {"$ref": "#"}}
    for _ in range(300):
        value = [random_value(draw, draw.randrange(3)) for _ in range(6)]
        text = json.dumps(value, indent=draw.choice([None, 1]), ensure_ascii=draw.random() < 0.5)
        result = json.loads(filtered(everywhere, text, draw.randint(1, 9)))
        assert json.dumps(result) == json.dumps(without_repeats(value))
        changed += len(result) < len(value)
    assert changed > 100


@pytest.mark.parametrize(
    ("schema", "written", "kept"),
    [
        (pydantic.TypeAdapter(Bag | Pack).json_schema(), {"kind": "bag", "items": [1, 1]}, None),
        (
            pydantic.TypeAdapter(Bag | Pack).json_schema(),
            {"kind": "pack", "items": [1, 1], "inner": {"x": {"kind": "pack", "items": [2, 3, 2]}}},
            {"kind": "pack", "items": [1], "inner": {"x": {"kind": "pack", "items": [2, 3]}}},
        ),
        (pydantic.TypeAdapter(list[int] | set[str]).json_schema(), [1, 1], None),
        (pydantic.TypeAdapter(list[int] | set[str]).json_schema(), ["a", "a"], ["a"]),
        (pydantic.TypeAdapter(tuple[list[int], set[int]]).json_schema(), [[1, 1], [1, 1]], [[1, 1], [1]]),
        ({"allOf": [{"properties": {"a": SET}}, {"properties": {"a": {"maxItems": 5}}}]}, {"a": [1, 1]}, {"a": [1]}),
        ({"patternProperties": {"^s": SET}}, {"s1": [1, 1], "l": [1, 1]}, {"s1": [1], "l": [1, 1]}),
    ],
)
def test_only_the_arrays_that_the_schema_makes_sets_are_touched(schema, written, kept):
    assert filtered(schema, json.dumps(written)) == json.dumps(kept or written)
    jsonschema.validate(kept or written, schema)


@pytest.mark.parametrize(
    ("keywords", "cause"), [({"minItems": 3}, "2 different items.*3"), ({"prefixItems": [{}, {}]}, "tuple")]
)
def test_a_set_that_would_break_its_schema_without_the_repeats_is_an_error(keywords, cause):
    assert filtered(SET | keywords, "[1, 2, 3]") == "[1, 2, 3]"
    with pytest.raises(RequestError, match=cause):
        filtered(SET | keywords, "[1, 1, 3]")


def test_a_client_gets_a_set_without_repeats_streamed_or_not_and_all_of_one_that_is_cut_short(agent):
    def ask(schema, **fields):
        wanted = {"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}}
        fields |= {"response_format": wanted, "reasoning_effort": "none"}
        return agent.client.chat.completions.create(model="m", messages=ASK, **fields)

    agent.says('["a", "b", "a", "c"]')
    assert ask(SET).choices[0].message.content == '["a", "b", "c"]'
    assert "".join(chunk.choices[0].delta.content for chunk in ask(SET, stream=True)) == '["a", "b", "c"]'
    assert agent.complete(prompt="a", max_tokens=99, extra_body={"guided_json": SET}).choices[0].text.count("a") == 1
    assert ask(SET | {"uniqueItems": False}).choices[0].message.content.count("a") == 2
    with pytest.raises(openai.BadRequestError, match="minItems asks for 4"):
        ask(SET | {"minItems": 4})
    agent.says('["a", "b', reason="length")
    assert ask(SET).choices[0].message.content == '["a", "b'
