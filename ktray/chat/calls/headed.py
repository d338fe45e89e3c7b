"""Reads a call whose name stands before its arguments, between markers."""

import re

from ktray.chat.calls.call_format import INDEX, CallFormat
from ktray.chat.calls.call_writer import NAME, CallWriter
from ktray.chat.calls.json_copy import copy_members
from ktray.chat.calls.json_end import expect_no_remnant, skip_surplus_braces
from ktray.chat.calls.tagged_arguments import read_tagged_arguments
from ktray.chat.reader import MalformedError, Reader, Reading

_PIECE = re.compile(r"<[^<>\s]+>|[^<\s]+|<\S+")


def read_headed(call_format: CallFormat, reader: Reader, calls: CallWriter) -> Reading[None]:
    """Models leave out pieces of the layout and change its whitespace, so each piece is optional."""
    layout = call_format.layout
    numbered, _, after_name = layout.after_name.rpartition(INDEX)
    endings = _PIECE.findall(layout.after_arguments)
    yield from _skip(reader, layout.opening + layout.before_name)
    yield from reader.space()
    name = (yield from reader.word(NAME)).strip()
    if numbered:
        name = re.sub(rf"{re.escape(numbered)}\d+\Z", "", name)
    if name not in calls.schemas:  # Without the marker after it, DeepSeek's "function" runs into the name.
        names = (name.removeprefix(piece) for piece in _PIECE.findall(layout.before_name))
        name = next((each for each in names if each in calls.schemas), name)
    yield from _skip(reader, after_name)
    yield from reader.space()
    if layout.tags:
        if not (yield from reader.sees(layout.tags.before_key, *endings)):
            raise MalformedError
        calls.start(name)
        yield from read_tagged_arguments(layout, reader, calls, calls.schemas.get(name, {}))
    elif (yield from reader.sees("{")):
        calls.start(name)
        start = reader.position
        yield from copy_members(reader, calls.arguments)
        yield from skip_surplus_braces(reader, reader.since(start))
        yield from expect_no_remnant(reader, (*endings, *call_format.markers))
    else:
        yield from _skip(reader, "".join(endings[:-1]))
        yield from reader.expect(endings[-1])
        calls.start(name)
        calls.arguments.open("{", "}")
    calls.arguments.close()
    yield from _skip(reader, layout.after_arguments + layout.closing)


def _skip(reader: Reader, text: str) -> Reading[None]:
    pieces = _PIECE.findall(text)
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        # A bare word goes with its marker, or the "function" of DeepSeek's header could be taken from a name.
        if piece.isalpha() and following:
            yield from reader.accept(piece + following)
        else:
            yield from reader.accept(piece)
