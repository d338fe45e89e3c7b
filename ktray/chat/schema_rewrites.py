"""Rewrites what llguidance refuses in a JSON schema, or follows into a dead end, as something that it enforces.

No rewrite allows a value that the schema does not, but for `uniqueItems`, which is enforced on the answer's text. What
has no rewrite is left in place, for llguidance to refuse by name.
"""

import itertools
import json
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ktray.chat.calls.schemas import Schema, properties, variants
from ktray.chat.schema_limits import MOST_NAMES, MOST_NAMES_IN_ONE

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # whose keys are no keywords
_DATA = ("const", "enum", "default", "examples", "required")
_NOTES = {"type", "title", "description", "default", "examples", "$defs"}  # which say nothing more about a name

_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^(_{4})*(_{2}==|_{3}=)?$"
# The formats that Pydantic and OpenAPI add. Any string is of the first ones.
_FORMATS: dict[str, Schema] = {
    **{name: {} for name in ("path", "file-path", "directory-path", "binary", "password")},
    **{name: {} for name in ("int32", "int64", "float", "double")},
    **{f"uuid{version}": {"pattern": _UUID % version} for version in range(1, 9)},
    **{name: {"pattern": _BASE64.replace("_", "[A-Za-z0-9+/]")} for name in ("base64", "byte")},
    "base64url": {"pattern": _BASE64.replace("_", "[A-Za-z0-9_-]")},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{name: {"format": "uri"} for name in ("url", "uri-reference", "multi-host-uri")},
}
_NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)"  # how zod's pattern for an email address begins; the format says as much
_BYTES = LLTokenizer("byte")


def rewritten(schema: Schema) -> Schema:
    return _Rewriter(schema).rewrite(schema)


def subschemas(schema: Any) -> Iterator[Schema]:
    """The schema and all that are within it."""
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), list):
            pending += part
        elif isinstance(part, Mapping):
            yield part
            for keyword, value in part.items():
                if keyword not in _DATA:
                    pending.append([*value.values()] if keyword in _BY_NAME and isinstance(value, Mapping) else value)


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root, self._names_left = root, MOST_NAMES
        parts = [*subschemas(root)]
        # `allOf` and `$ref` can bring the names of any object together with the patterns of any other.
        self._names = _spelt(name for part in parts for name in properties(part))
        self._has_anchors = any(not f"{part.get('$ref', '#')}/".startswith("#/") for part in parts)

    def rewrite(self, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return [*map(self.rewrite, value)] if isinstance(value, list) else value
        schema = {keyword: self._within(keyword, item) for keyword, item in value.items()}
        if not self._has_anchors:  # which the reader of the answer does not follow
            schema.pop("uniqueItems", None)
        _replace_format(schema)
        if "propertyNames" in value and (objects := self._objects_with(value["propertyNames"])) is not None:
            del schema["propertyNames"]
            _require(schema, objects)
        if isinstance(patterns := schema.get("patternProperties"), dict):
            for pattern in [pattern for pattern in patterns if "$" in pattern]:
                if (names := _matching(pattern, self._names)) and _matches_only(pattern, names):
                    _name_properties(schema, names, patterns.pop(pattern))
        return schema

    def _within(self, keyword: str, value: Any) -> Any:
        if keyword in _BY_NAME and isinstance(value, Mapping):
            return {name: self.rewrite(item) for name, item in value.items()}
        return value if keyword in _DATA else self.rewrite(value)

    def _objects_with(self, names: Any) -> Schema | None:
        """A schema for the objects whose names match `names`, if one can be written without `propertyNames`."""
        if names is False:
            return {"additionalProperties": False}
        forms = [{key: form[key] for key in form.keys() - _NOTES} for form in variants(names, self._root)]
        if {} in forms:
            return {}
        if all(form.keys() == {"const"} or (form.keys() == {"enum"} and type(form["enum"]) is list) for form in forms):
            listed = [name for form in forms for name in form.get("enum", [form.get("const")]) if isinstance(name, str)]
            self._names_left -= len(listed)
            if len(listed) > MOST_NAMES_IN_ONE or self._names_left < 0:
                return None
            return {"properties": {name: {} for name in listed}, "additionalProperties": False}
        if None in (patterns := [*map(_as_pattern, forms)]):
            return None
        return self.rewrite({"patternProperties": {"|".join(map(str, patterns)): {}}, "additionalProperties": False})


def _replace_format(schema: dict[str, Any]) -> None:
    name, pattern = schema.get("format"), schema.get("pattern")
    if name == "email" and isinstance(pattern, str) and pattern.startswith(_NO_STRAY_DOTS):
        schema["pattern"] = "^" + pattern.removeprefix(_NO_STRAY_DOTS)
    elif isinstance(name, str) and name not in _ENFORCED_FORMATS:
        if pattern is not None:  # zod writes the pattern that a format of its own stands for
            del schema["format"]
        elif name in _FORMATS:
            _require(schema, _FORMATS[schema.pop("format")])


def _as_pattern(string: Schema) -> str | None:
    if isinstance(name := string.get("format"), str):
        known = {"pattern": _UUID % "[1-8]"} if name == "uuid" else _FORMATS.get(name, {"format": name})
        string = {**({} if "pattern" in string else known), **{key: string[key] for key in string.keys() - {"format"}}}
    if string.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{string.get('minLength', 0)},{string.get('maxLength', '')}}}$"
    return string["pattern"] if string.keys() == {"pattern"} and isinstance(string["pattern"], str) else None


def _require(schema: dict[str, Any], other: Schema) -> None:
    if other and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, other]


def _name_properties(schema: dict[str, Any], names: Collection[str], values: Any) -> None:
    """In place of a pattern. After a comma, llguidance would wait for one more name that matches it, and none does."""
    if isinstance(listed := schema.setdefault("properties", {}), dict):
        listed |= {name: {"allOf": [listed[name], values]} if name in listed else values for name in names}


def _matches_only(pattern: str, names: Collection[str]) -> bool:
    """Follows each name through the pattern, up to the first byte that leads to none of them."""
    matcher, position, pending = _matcher(pattern), 0, [(0, sorted(_spelt(names).values()))]
    while pending:
        length, group = pending.pop()  # names whose first `length` bytes are the same
        if length:
            matcher.rollback(position - length + 1)
            matcher.consume_token(group[0][length - 1])
            position = length
        branches = [[*branch] for _, branch in itertools.groupby(group, operator.itemgetter(length))]
        if int.from_bytes(matcher.compute_bitmask()).bit_count() > len(branches):
            return False
        pending += [(length + 1, branch) for branch in branches if len(branch[0]) > length + 1]
    return not matcher.is_error()


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """By llguidance's own reading of the pattern."""
    return _matching(pattern, _spelt(names))


def _spelt(names: Iterable[str]) -> dict[str, list[int]]:
    return {name: [*json.dumps(name, ensure_ascii=False).encode(errors="replace")] for name in names}


def _matching(pattern: str, spelt: Mapping[str, list[int]]) -> list[str]:
    matcher = _matcher(pattern)
    return [name for name, tokens in spelt.items() if matcher.validate_tokens(tokens) == len(tokens)]


def _matcher(pattern: str) -> LLMatcher:
    schema = {"type": "string", "pattern": pattern}
    return LLMatcher(_BYTES, LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)
