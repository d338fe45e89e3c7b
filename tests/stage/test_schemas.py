"""A random model, which knows nothing of JSON, under JSON schemas."""

import json

import jsonschema
from llguidance import LLMatcher

from ktray.messages.generation import Request, Sampling, Steering
from tests.support.pipeline import Pipeline
from tests.support.worded import worded_model

WORD = {"type": "string", "maxLength": 8}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": -5, "maximum": 130}),
    record(["note", "ok"], id=DIGIT, note=WORD, ok={"type": "boolean"}),
    {"type": "array", "items": record(x=DIGIT, y={"type": ["null", "boolean"]}), "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [DIGIT, WORD, {"const": "<|im_end|>"}], "items": False, "minItems": 3},
    {"enum": ["red", "日本", 'a "quoted" \\ one', 4, None, {"deep": [1]}]},
    {"anyOf": [record(kind={"const": "a"}, a=DIGIT), record(kind={"const": "b"}, b=WORD)]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3,5}$"},
    {"type": "number", "exclusiveMinimum": -1.5, "maximum": 20},
    record(day={"type": "string", "format": "date"}, even={**DIGIT, "multipleOf": 2}),
    {"$defs": {"node": record(["next"], value=DIGIT, next={"$ref": "#/$defs/node"})}, "$ref": "#/$defs/node"},
]


def test_200_sampled_answers_all_validate():
    worded, schemas = worded_model(), SCHEMAS * 20
    requests = []
    for seed, schema in enumerate(schemas):
        grammar = LLMatcher.grammar_from_json_schema(schema, {"whitespace_pattern": " ?" if seed % 3 else ""})
        sampling = Sampling(1.0 + seed % 4, 20 * (seed % 7), 1.0 - seed % 3 / 10, seed)
        requests.append(Request((seed,), 400, sampling, worded.ends, steering=Steering(grammar=grammar)))
    with Pipeline(worded.path, max_batch_size=16, kv_tokens=2048) as pipeline:
        texts = [*map(worded.text, pipeline.generate(requests))]
    for schema, text in zip(schemas, texts, strict=True):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len({*texts}) > 150
