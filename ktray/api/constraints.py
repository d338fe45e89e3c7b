"""The fields that hold an answer to a schema or a grammar, as OpenAI, llama.cpp, vLLM and SGLang name them."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ktray.api.body import Fields, checked_json
from ktray.api.endpoint import to_json
from ktray.api.errors import ApiError, blaming, unsupported
from ktray.api.query import Constraint
from ktray.chat.grammars import grammar_for_choices, grammar_for_regex, grammar_for_spaced_json, grammar_for_text

MAX_SCHEMA_BYTES = 256 << 10  # also of a grammar
ANY_OBJECT = {"type": "object"}


def _bounded(value: Any) -> Any:
    if (size := len(to_json(value))) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}")
    return value


def _parsed(value: Any) -> Any:
    """vLLM and SGLang also take a schema as a string. An empty one is absent, as SillyTavern sends {} for none."""
    if not isinstance(value, str):
        return value or None
    try:
        return checked_json(json.loads(_bounded(value.strip() or "{}"))) or None
    except (json.JSONDecodeError, RecursionError):
        raise ValueError("must be a JSON schema, as an object or in a string") from None


Schema = Annotated[dict[str, Any], AfterValidator(_bounded)]
_SchemaOrText = Annotated[Schema | None, BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)]
_Source = Annotated[str, AfterValidator(_bounded)]
_Choices = Annotated[list[str], Field(fail_fast=True), AfterValidator(_bounded)]


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    given: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        """Chat completions have the schema one level down."""
        if isinstance(value, dict) and isinstance(inner := value.get("json_schema"), dict):
            return value | {"schema": inner.get("schema", ANY_OBJECT)}
        return value

    @model_validator(mode="after")
    def _has_schema(self) -> "Format":
        if self.type == "json_schema" and self.given is None:
            raise ValueError("a format of type json_schema needs a schema")
        return self

    @property
    def wanted(self) -> dict[str, Any] | None:
        return None if self.type == "text" else ANY_OBJECT if self.given is None else self.given


class _StructuredOutputs(Fields):
    given: _SchemaOrText = Field(default=None, alias="json")
    json_object: bool = False
    regex: _Source = ""
    choice: _Choices = Field(default=[])
    grammar: _Source = ""
    whitespace_pattern: _Source | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    structural_tag: Any = None


class Constrained(Fields):
    response_format: Format = Format()
    json_schema: _SchemaOrText = None
    grammar: _Source = ""
    ebnf: _Source = ""
    regex: _Source = ""
    guided_json: _SchemaOrText = None
    guided_grammar: _Source = ""
    guided_regex: _Source = ""
    guided_choice: _Choices = Field([])
    guided_whitespace_pattern: _Source | None = None
    structured_outputs: _StructuredOutputs = _StructuredOutputs()

    @property
    def has_own_grammar(self) -> bool:
        return self._json_space() is not None or any(kind != "schema" for _, kind, _ in self._given({}))

    def constraint(self, **own_schemas: dict[str, Any] | None) -> Constraint | None:
        """`own_schemas` are those of the protocol's own fields. This may take seconds, for a new grammar."""
        for name in ("structural_tag", "disable_additional_properties"):
            if getattr(self.structured_outputs, name):
                raise unsupported(f"structured_outputs.{name}")
        given = [*self._given(own_schemas)]
        if any(kind == "schema" and value != ANY_OBJECT for _, kind, value in given):  # which says more than JSON mode
            given = [each for each in given if each[2] != ANY_OBJECT]
        if not given:
            return None
        field, kind, value = given[0]
        # Some clients send one grammar under each server's name for it.
        if other := next((name for name, *same in given if same != [kind, value]), None):
            raise ApiError(f"{field} and {other} both constrain the answer; give only one", other)
        with blaming(field):
            if kind != "schema":
                compiler: Any = {"text": grammar_for_text, "regex": grammar_for_regex, "choice": grammar_for_choices}
                return Constraint(field, grammar=compiler[kind](value))
            space = self._json_space()
            return Constraint(field, value, None if space is None else grammar_for_spaced_json(value, space))

    def _given(self, own_schemas: dict[str, dict[str, Any] | None]) -> Iterator[tuple[str, str, Any]]:
        """Each field that is set, with its kind and its value."""
        inner = self.structured_outputs
        schemas = own_schemas | {
            "response_format": self.response_format.wanted,
            "json_schema": self.json_schema,
            "guided_json": self.guided_json,
            "structured_outputs.json": inner.given,
            "structured_outputs.json_object": ANY_OBJECT if inner.json_object else None,
        }
        yield from ((name, "schema", schema) for name, schema in schemas.items() if schema is not None)
        others = [
            *((name, "text", getattr(self, name).strip()) for name in ("grammar", "ebnf", "guided_grammar")),
            ("structured_outputs.grammar", "text", inner.grammar.strip()),
            *((name, "regex", getattr(self, name)) for name in ("regex", "guided_regex")),
            ("structured_outputs.regex", "regex", inner.regex),
            ("guided_choice", "choice", self.guided_choice),
            ("structured_outputs.choice", "choice", inner.choice),
        ]
        yield from (each for each in others if each[2])

    def _json_space(self) -> str | None:
        inner = self.structured_outputs
        given = ("" if inner.disable_any_whitespace else None, inner.whitespace_pattern, self.guided_whitespace_pattern)
        return next((space for space in given if space is not None), None)
