"""Limits on JSON schemas. Beyond them llguidance overflows its stack, takes gigabytes or gives up in mid-answer."""

from collections.abc import Iterator, Mapping
from typing import Any

MOST_NAMES_IN_ONE, MOST_NAMES = 400, 4000
_LONGEST_PATTERN, _MOST_NAME_PATTERNS = 2000, 200
_DEEPEST = 1500  # if every reference led on to the next


def excess(schema: Mapping[str, Any]) -> str:
    """Why a schema is too large to be enforced. Nothing if it is not."""
    names, name_patterns, depths = 0, 0, dict[str, int]()
    for part, depth in _objects(schema):
        count = max(len(_members(part, "properties")), len(_members(part, "required")))
        names += count
        if count > MOST_NAMES_IN_ONE or names > MOST_NAMES:
            return f"an object may have {MOST_NAMES_IN_ONE} properties, and all together {MOST_NAMES:,}"
        name_patterns += len(_members(part, "patternProperties"))
        name_patterns += any(keyword != "type" for keyword in _members(part, "propertyNames"))
        if name_patterns > _MOST_NAME_PATTERNS:
            return f"it may have {_MOST_NAME_PATTERNS} patternProperties and propertyNames"
        patterns = [part.get("pattern"), *_members(part, "patternProperties")]
        if any(isinstance(pattern, str) and len(pattern) > _LONGEST_PATTERN for pattern in patterns):
            return f"a pattern may have {_LONGEST_PATTERN:,} characters"
        if isinstance(reference := part.get("$ref"), str):
            depths[reference] = max(depth, depths.get(reference, 0))
    if sum(depths.values()) > _DEEPEST:
        return f"the depths at which its {len(depths):,} different references stand may add up to {_DEEPEST:,}"
    return ""


def _objects(schema: Any) -> Iterator[tuple[Mapping[str, Any], int]]:
    pending = [(schema, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping):
            yield value, depth
            value = [*value.values()]
        pending += [(item, depth + 1) for item in value if isinstance(item, Mapping | list)]


def _members(part: Mapping[str, Any], key: str) -> Mapping[str, Any] | list[Any]:
    return members if isinstance(members := part.get(key), Mapping | list) else []
