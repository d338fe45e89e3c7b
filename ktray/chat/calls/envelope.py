"""Reads calls that are each one JSON object, the envelope, which holds the name and the arguments."""

from typing import Any

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.json_copy import copy_members, dump, parse_mended, read_key, read_value
from ktray.chat.calls.json_end import check_missing_brace, expect_no_remnant, skip_surplus_braces
from ktray.chat.calls.schemas import properties, variants
from ktray.chat.reader import MalformedError, Reader, Reading

BEFORE_NAME, AFTER_NAME = '{"name": "', '", "arguments": '
_WRAPPERS = ("arguments", "parameters")
_HARMLESS_MEMBERS = {"id", "type", "index", "description"}
_KEYS = tuple(quote + key for quote in "\"'" for key in ("name", "function", *_WRAPPERS, *_HARMLESS_MEMBERS))
_CLOSING_TAGS = ("</tool_call>", "</function_call>")


def read_envelopes(call_format: CallFormat, reader: Reader, calls: CallWriter) -> Reading[None]:
    """Reads one envelope or several, whether or not they have a list's brackets and commas."""
    marked = bool((yield from reader.accept(*call_format.openers)))
    listed = yield from reader.accept("[")
    markers = (*call_format.openers, *_CLOSING_TAGS, "]\n", "] ", "]<")
    yield from _read_envelope(reader, calls, markers, marked)
    while (yield from _sees_next_envelope(reader)):
        yield from reader.accept(",")
        yield from _read_envelope(reader, calls, markers, marked or bool(listed))
    if listed:
        yield from reader.accept(",")
        yield from reader.accept("]")
    yield from reader.accept(*_CLOSING_TAGS)


def _read_envelope(reader: Reader, calls: CallWriter, markers: tuple[str, ...], marked: bool) -> Reading[None]:
    """Arguments that follow the name are streamed. Any other shape is read whole, and then made sense of.

    Unless it is `marked` as a call, an object is one only if it names one of the tools.
    """
    yield from reader.expect("{")
    members: dict[str, Any] = {}
    streamed = ""  # the text of the arguments
    while True:
        if (key := (yield from read_key(reader))) in members:
            raise MalformedError
        yield from reader.space()
        if key in _WRAPPERS and "name" in members and not streamed and (yield from reader.sees("{")):
            _start(calls, members["name"], marked)
            start = reader.position
            yield from copy_members(reader, calls.arguments)
            streamed = reader.since(start)
        else:
            members[key] = yield from read_value(reader)
        if (yield from _sees_next_envelope(reader)) or not (yield from reader.accept(",")):
            break
        if (yield from reader.sees_after_space("}")):
            break
    if (yield from reader.accept("}")):
        yield from skip_surplus_braces(reader, streamed or dump(_interpret(calls, members)[1]))
    elif streamed:
        check_missing_brace(streamed)
    else:
        raise MalformedError
    if not (yield from _sees_next_envelope(reader)):
        yield from expect_no_remnant(reader, markers)
    if streamed:
        _check_no_argument_outside(calls, members)
        calls.arguments.close()
    else:
        name, arguments = _interpret(calls, members)
        _start(calls, name, marked)
        calls.arguments.write(dump(arguments))


def _sees_next_envelope(reader: Reader) -> Reading[bool]:
    start = reader.position
    yield from reader.accept(",")
    found = (yield from reader.accept("{")) and (yield from reader.accept(*_KEYS))
    reader.rewind(start)
    return bool(found)


def _check_no_argument_outside(calls: CallWriter, members: dict[str, Any]) -> None:
    """A brace that comes too early leaves the remaining arguments in the envelope."""
    if not (keys := members.keys() - {"name"}):
        return
    schema = calls.schemas.get(str(members.get("name")), {"type": "object"})
    for form in variants(schema, schema):
        is_open = form.get("additionalProperties", bool(form) and "properties" not in form) is not False
        takes_unlisted = is_open or "patternProperties" in form
        if keys & {*_WRAPPERS, *properties(form)} or (takes_unlisted and keys - _HARMLESS_MEMBERS):
            raise MalformedError


def _start(calls: CallWriter, name: Any, marked: bool) -> None:
    if not marked and not (isinstance(name, str) and name in calls.schemas):
        raise MalformedError
    calls.start(name)


def _interpret(calls: CallWriter, members: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if "name" not in members and isinstance(members.get("function"), dict):  # the shape of a tool's declaration
        members = members["function"]
    wrapper = next((key for key in _WRAPPERS if key in members), None)
    beside = {key: value for key, value in members.items() if key != (wrapper or "name")}
    if wrapper:
        _check_no_argument_outside(calls, beside)
    arguments = (members[wrapper] if wrapper else beside) or {}
    arguments = parse_mended(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise MalformedError
    return members.get("name"), arguments
