"""Enforces a schema's `uniqueItems`, which no grammar can express, by leaving repeated items out of the answer."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from ktray.chat.calls.schemas import Schema, standalone, type_of, types
from ktray.chat.schema_rewrites import matching, subschemas
from ktray.errors import RequestError

_MOST_STEPS = 20_000  # through references and combiners, for one value
_SCALARS = json.JSONDecoder(parse_int=Decimal)  # `int` refuses very long numbers

_Alternative = list[Schema]  # one way for a value to be valid: it matches all of these


def sets_schema(schema: Schema | None) -> Schema | None:
    """The schema as `UniqueItems` takes it, or nothing if it has no array of unique items."""
    has_sets = schema and any(part.get("uniqueItems") is True for part in subschemas(schema))
    return standalone(schema, schema) if schema and has_sets else None


@dataclass
class _Container:
    """An array or an object that is open. Equal values have the same number."""

    is_array: bool
    alternatives: list[_Alternative]  # that what has been read so far leaves possible
    start: int  # of the member being read, with the comma before it
    name: str = ""  # of that member, in an object
    inner: int | None = None  # the number of that member, if it is a container
    members: list[Hashable] = field(default_factory=list)
    seen: set[int] = field(default_factory=set)
    has_dropped: bool = False

    @property
    def is_set(self) -> bool:
        return self.is_array and True in self.keyword("uniqueItems")

    def keyword(self, name: str) -> list[Any]:
        return [part[name] for alternative in self.alternatives for part in alternative if name in part]

    def member_schemas(self, alternative: _Alternative) -> list[Any]:
        if self.is_array:
            return [_item_schema(part, len(self.members)) for part in alternative]
        return [schema for part in alternative for schema in _property_schemas(part, self.name)]


class UniqueItems:
    """Reads one answer, which a grammar keeps valid in every other way. An item of a set is held until it is whole."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._text: list[str] = []  # by character
        self._released = 0
        self._open: list[_Container] = []
        self._numbers: dict[Hashable, int] = {}
        self._in_string = self._is_escaped = False

    def push(self, text: str) -> str:
        for character in text:
            if self._in_string or character == '"':
                self._in_string ^= character == '"' and not self._is_escaped
                self._is_escaped = character == "\\" and not self._is_escaped
            elif character in "[{":
                self._begin(is_array=character == "[")
            elif character in ":,]}" and self._open:
                self._punctuate(character, self._open[-1])
            self._text.append(character)
        return self._release(next((each.start for each in self._open if each.is_set), len(self._text)))

    def finish(self) -> str:
        """What is held of an answer that was cut short."""
        return self._release(len(self._text))

    def _release(self, end: int) -> str:
        text = "".join(self._text[self._released : end])
        self._released += len(text)
        return text

    def _begin(self, is_array: bool) -> None:
        outer, kind = self._open[-1] if self._open else None, "array" if is_array else "object"
        starts = [*map(outer.member_schemas, outer.alternatives)] if outer else [[self._schema]]
        alternatives = [each for each in self._alternatives(starts) if all(kind in types(part) for part in each)]
        self._open.append(_Container(is_array, alternatives, len(self._text) + 1))

    def _punctuate(self, mark: str, container: _Container) -> None:
        written = "" if container.inner is not None else "".join(self._text[container.start :]).lstrip(",:").strip()
        if mark == ":":
            container.name = json.loads(written)
        elif container.inner is not None:
            self._add(container, container.inner)
        elif written:
            value = _SCALARS.decode(written)
            self._narrow(container, value)
            self._add(container, self._number((isinstance(value, bool), value)))
        container.start, container.inner = len(self._text), None
        if mark in "]}":
            self._end(self._open.pop())

    def _add(self, container: _Container, number: int) -> None:
        if number in container.seen and container.is_set:
            del self._text[container.start :]
            container.has_dropped = True
        else:
            container.members.append(number if container.is_array else (container.name, number))
            container.seen.add(number)

    def _end(self, container: _Container) -> None:
        count = len(container.members)
        if container.has_dropped:
            if count < (least := max(container.keyword("minItems"), default=0)):
                raise _failure(f"the model gave {count} different items where minItems asks for {least}")
            if container.keyword("prefixItems") or list in map(type, container.keyword("items")):
                raise _failure("the model repeated an item of a tuple")
        if self._open:
            members = ("array", *container.members) if container.is_array else frozenset(container.members)
            self._open[-1].inner = self._number(members)

    def _number(self, value: Hashable) -> int:
        return self._numbers.setdefault(value, len(self._numbers))

    def _narrow(self, container: _Container, value: Any) -> None:
        """A union's tag, or the type of an item, often tells which of its branches the answer follows."""
        if len(container.alternatives) > 1:
            container.alternatives = [
                alternative
                for alternative in container.alternatives
                if any(
                    all(_admits(part, value) for part in each)
                    for each in self._alternatives([container.member_schemas(alternative)])
                )
            ]

    def _alternatives(self, starts: list[list[Any]]) -> list[_Alternative]:
        """Of a value that matches all the schemas in one of `starts`, with references and combiners followed."""
        found: dict[frozenset[int], _Alternative] = {}
        pending: list[tuple[_Alternative, list[Any]]] = [([], schemas) for schemas in starts]
        for _ in range(_MOST_STEPS):
            if not pending:
                return [*found.values()]
            taken, rest = pending.pop()
            if not rest:
                found[frozenset(map(id, taken))] = taken
            elif isinstance(part := rest.pop(), Mapping) and not any(part is each for each in taken):
                rest += [self._schema["$defs"][part["$ref"].rpartition("/")[2]]] if "$ref" in part else []
                rest += part.get("allOf", [])
                ways = ([one, other] for one in part.get("anyOf", [True]) for other in part.get("oneOf", [True]))
                pending += [([*taken, part], rest + way) for way in ways]
            elif part is not False:
                pending.append((taken, rest))
        raise _failure("the schema's unions have too many combinations")


def _item_schema(array: Schema, index: int) -> Any:
    items = array.get("items", True)
    first, others = (items, array.get("additionalItems", True)) if isinstance(items, list) else ([], items)
    first = array.get("prefixItems", first)
    return first[index] if index < len(first) else others


def _property_schemas(record: Schema, name: str) -> list[Any]:
    named = [record["properties"][name]] if name in record.get("properties", ()) else []
    named += [schema for pattern, schema in record.get("patternProperties", {}).items() if matching(pattern, [name])]
    return named or [record.get("additionalProperties", True)]


def _admits(schema: Schema, scalar: Any) -> bool:
    """By its type and its listed values alone."""
    listed = [schema["const"]] if "const" in schema else schema.get("enum", [scalar])
    is_number = type(scalar) in (Decimal, float)
    return scalar in listed and bool(types(schema) & ({"integer", "number"} if is_number else {type_of(scalar)}))


def _failure(cause: str) -> RequestError:
    return RequestError(f"uniqueItems cannot be met, since {cause}; try again, or loosen the schema")
