"""Reads the JSON schemas of tools, which may be anything that a client sent."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string", list: "array"}
_ALL_TYPES = frozenset({*_TYPES.values(), "object"})
_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
_MOST_STEPS, _MOST_VARIANTS = 500, 200  # references can be circular, and combinations multiply


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "object")


def types(schema: Schema) -> frozenset[str]:
    """Of a schema without combiners."""
    match schema:
        case {"const": value}:
            return frozenset({type_of(value)})
        case {"enum": [*values]} if values:
            return frozenset(map(type_of, values))
        case {"type": [*names]} | {"type": names}:
            named = {names} if isinstance(names, str) else set(map(str, names)) if isinstance(names, list) else set()
            return _ALL_TYPES & (named | ({"integer"} if "number" in named else set())) or _ALL_TYPES
    return _ALL_TYPES


def properties(schema: Schema) -> dict[str, Any]:
    """Those that are only named as required may be anything."""
    listed = schema.get("properties")
    listed = dict(listed) if isinstance(listed, Mapping) else {}
    return listed | {name: {} for name in required(schema) if name not in listed}


def required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def variants(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, with no references or combiners at their top."""
    done: list[Schema] = []
    pending: list[tuple[Schema, list[Any]]] = [({}, [schema])]  # what is merged, and what must hold as well
    for _ in range(_MOST_STEPS):
        if not pending or len(done) == _MOST_VARIANTS:
            break
        merged, rest = pending.pop()
        if not rest:
            done.append(merged)
            continue
        part, *rest = rest
        part = part if isinstance(part, Mapping) else {}
        merged = _merge(merged, part)
        rest += [_resolve(part["$ref"], root)] if "$ref" in part else []
        rest += _listed(part, "allOf")
        branches = _listed(part, "anyOf") or _listed(part, "oneOf")
        pending += [(merged, [branch, *rest]) for branch in reversed(branches)] or [(merged, rest)]
    return done or [{}]


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with the other parts that it refers to."""
    references: list[str] = []

    def relinked(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return [*map(relinked, value)] if isinstance(value, list) else value
        copy = {key: relinked(item) for key, item in value.items() if key != "$defs"}
        if _is_local(reference := value.get("$ref", "")):
            references.extend({reference} - {*references})
            copy["$ref"] = f"#/$defs/{references.index(reference)}"
        return copy

    top = relinked(schema)
    # The list grows while it is read.
    parts = {str(index): relinked(_resolve(reference, root)) or {} for index, reference in enumerate(references)}
    return {**top, "$defs": parts}


def attempts(schema: Schema) -> Iterator[Schema]:
    """A tool's parameters, and then ever looser schemas for when llguidance refuses them."""
    strict = {**schema, "type": "object"}
    # Left open, as JSON Schema has it, a list of parameters invites a small model to make up more without end.
    is_list = not schema or ("properties" in schema and not any(key in schema for key in _COMBINERS))
    if is_list and "additionalProperties" not in schema:
        strict |= {"properties": properties(schema), "additionalProperties": False}
    yield strict
    yield _loosened(strict)
    yield {"type": "object", "properties": {name: {} for name in properties(schema)}, "required": required(schema)}


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key][:_MOST_VARIANTS] if isinstance(schema.get(key), list) else []


def _merge(base: Schema, part: Schema) -> Schema:
    merged = {**base, **{key: value for key, value in part.items() if key not in _COMBINERS}}
    if base.keys() & {"properties", "required"}:
        added = {name: value for name, value in properties(part).items() if value != {}}
        merged |= {"properties": properties(base) | added, "required": required(base) + required(part)}
    return merged


def _resolve(reference: Any, root: Schema) -> Any:
    if not _is_local(reference):
        return {}
    value: Any = root
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _is_local(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _loosened(value: Any) -> Any:
    """Without what real schemas are refused for: look-around, other documents, and the bounds of a double."""
    if isinstance(value, Mapping):
        return {key: _loosened(item) for key, item in value.items() if not _is_troublesome(key, item)}
    return [*map(_loosened, value)] if isinstance(value, list) else value


def _is_troublesome(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return key in ("pattern", "$schema", "$id") or (key == "$ref" and not _is_local(value))
    return key.lower().endswith(("minimum", "maximum")) and isinstance(value, int | float) and abs(value) > 2**53
