"""Reads a call that is one JSON object, holding its name and its arguments."""

import json
from typing import Any

from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.json_copy import copy_value, dump, read_key, read_value
from ktray.chat.reader import MalformedError, Reader, Reading

BEFORE_NAME, AFTER_NAME = '{"name": "', '", "arguments": '
_WRAPPERS = ("arguments", "parameters")


def read_envelope(reader: Reader, calls: CallWriter, marked: bool = True) -> Reading[None]:
    """Arguments that follow the name are streamed. Any other shape is read whole, and then made sense of.

    Unless it is `marked` as a call, an object is one only if it names one of the tools.
    """
    yield from reader.expect("{")
    members: dict[str, Any] = {}
    streamed = False
    while True:
        key = yield from read_key(reader)
        yield from reader.space()
        if key in _WRAPPERS and "name" in members and not streamed and (yield from reader.sees("{")):
            _start(calls, members["name"], marked)
            yield from copy_value(reader, calls.arguments)
            streamed = True
        else:
            members[key] = yield from read_value(reader)
        if not (yield from reader.accept(",")):
            break
    closed = yield from reader.accept("}")
    if not streamed:
        if not closed:
            raise MalformedError
        name, arguments = _interpret(members)
        _start(calls, name, marked)
        calls.arguments.write(arguments)
    reader.mark()


def _start(calls: CallWriter, name: Any, marked: bool) -> None:
    if not marked and not (isinstance(name, str) and name in calls.schemas):
        raise MalformedError
    calls.start(name)


def _interpret(members: dict[str, Any]) -> tuple[Any, str]:
    if "name" not in members and isinstance(members.get("function"), dict):  # the shape of a tool's declaration
        members = members["function"]
    beside = {key: value for key, value in members.items() if key != "name"}
    arguments = next((members[key] for key in _WRAPPERS if key in members), beside) or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return members.get("name"), dump(arguments, allow_nan=False)
    except (ValueError, RecursionError):
        pass
    raise MalformedError
