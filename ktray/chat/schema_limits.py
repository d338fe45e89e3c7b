"""Limits on JSON schemas. Beyond them llguidance overflows its stack, takes gigabytes or gives up in mid-answer."""

from collections.abc import Iterator, Mapping
from typing import Any

from ktray.chat.errors import TextError

MOST_NAMES_IN_ONE, MOST_NAMES = 400, 4000
_LONGEST_PATTERN, _MOST_NAME_PATTERNS = 2000, 200
_MOST_COMPARISONS = 120_000  # as many as one object may need under the limits above
_NAME_UNIT = 32  # A longer name counts once more for each so many characters.
_TOO_MANY_COMPARISONS = (
    f"the number of patternProperties and propertyNames, times that of names and patterns, may be {_MOST_COMPARISONS:,}"
)
_DEEPEST = 1500  # if every reference led on to the next


def excess(schema: Mapping[str, Any]) -> str:
    """Why a schema is too large to be enforced. Nothing if it is not."""
    names, name_patterns, depths = 0, 0, dict[str, int]()
    for part, depth in _objects(schema):
        count = max(len(_members(part, "properties")), len(_members(part, "required")))
        names += count
        if count > MOST_NAMES_IN_ONE or names > MOST_NAMES:
            return f"an object may have {MOST_NAMES_IN_ONE} properties, and all together {MOST_NAMES:,}"
        name_patterns += _count_name_patterns(part)
        if name_patterns > _MOST_NAME_PATTERNS:
            return f"it may have {_MOST_NAME_PATTERNS} patternProperties and propertyNames"
        patterns = [part.get("pattern"), *_members(part, "patternProperties")]
        if any(isinstance(pattern, str) and len(pattern) > _LONGEST_PATTERN for pattern in patterns):
            return f"a pattern may have {_LONGEST_PATTERN:,} characters"
        if isinstance(reference := part.get("$ref"), str):
            depths[reference] = max(depth, depths.get(reference, 0))
    if sum(depths.values()) > _DEEPEST:
        return f"the depths at which its {len(depths):,} different references stand may add up to {_DEEPEST:,}"
    return _TOO_MANY_COMPARISONS if name_patterns and _count_comparisons(schema) > _MOST_COMPARISONS else ""


class PatternBudget:
    """Bounds the work on the patterns for names in all of a request's tools."""

    def __init__(self) -> None:
        self._comparisons = 0

    def spend(self, schema: Mapping[str, Any]) -> None:
        self._comparisons += _count_comparisons(schema)
        if self._comparisons > _MOST_COMPARISONS:
            raise TextError(
                f"the tools' schemas are too large to enforce: {_TOO_MANY_COMPARISONS} in all; send fewer tools, or "
                "leave the choice of tool to the model",
                "tools",
            )


def _count_comparisons(schema: Mapping[str, Any]) -> int:
    """Each pattern for names is compared with every name, and with every other pattern."""
    parts = [part for part, _ in _objects(schema)]
    patterns = sum(map(_count_name_patterns, parts))
    names = {str(name) for part in parts for key in ("properties", "required") for name in _members(part, key)}
    return patterns * (patterns + sum(1 + len(name) // _NAME_UNIT for name in names))


def _count_name_patterns(part: Mapping[str, Any]) -> int:
    return len(_members(part, "patternProperties")) + any(key != "type" for key in _members(part, "propertyNames"))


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
