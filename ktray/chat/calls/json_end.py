"""Checks that JSON arguments ended where they seemed to, since a brace too many or too few can move values."""

from typing import Any

from ktray.chat.calls.json_copy import parse_mended
from ktray.chat.reader import MalformedError, Reader, Reading


def check_missing_brace(arguments: str) -> None:
    """If the missing brace may be an inner object's, the members after that object may have slipped into it."""
    if any(len(inner) > 1 for inner in _last_objects(arguments)[1:]):
        raise MalformedError


def skip_surplus_braces(reader: Reader, arguments: str) -> Reading[None]:
    """If the surplus brace may have closed an inner object early, that object's other members may have slipped out."""
    if not (yield from reader.accept("}")):
        return
    if any(isinstance(value, dict) for each in _last_objects(arguments) for value in [*each.values()][:-1]):
        raise MalformedError
    while (yield from reader.accept("}")):
        pass


def expect_no_remnant(reader: Reader, markers: tuple[str, ...]) -> Reading[None]:
    """Unless one of `markers` comes next, a later brace may be the true end, after an unescaped quote."""
    if not (yield from reader.sees_after_space(*markers)) and "}" in (yield from reader.peek_rest()):
        raise MalformedError


def _last_objects(arguments: str) -> list[dict[str, Any]]:
    """The objects that the run of braces at the end closes, the outermost first."""
    objects, value = [], parse_mended(arguments)
    while isinstance(value, dict):
        objects.append(value)
        value = next(reversed(value.values()), None)
    return objects
