"""Reads a call whose name stands before its arguments, between markers."""

import re

from ktray.chat.calls.call_format import INDEX, Layout
from ktray.chat.calls.call_writer import NAME, CallWriter
from ktray.chat.calls.json_copy import copy_value
from ktray.chat.reader import MalformedError, Reader, Reading

_PIECE = re.compile(r"<[^<>\s]+>|[^<\s]+|<\S+")


def read_headed(layout: Layout, reader: Reader, calls: CallWriter) -> Reading[None]:
    """Models leave out pieces of the layout and change its whitespace, so each piece is optional."""
    numbered, _, after_name = layout.after_name.rpartition(INDEX)
    endings = _PIECE.findall(layout.after_arguments)
    yield from _skip(reader, layout.opening + layout.before_name)
    yield from reader.space()
    name = (yield from reader.word(NAME)).strip()
    if numbered:
        name = re.sub(rf"{re.escape(numbered)}\d+\Z", "", name)
    yield from _skip(reader, after_name)
    yield from reader.space()
    ahead = yield from reader.sees(layout.tags.before_key if layout.tags else "{", *endings)
    if not ahead:
        raise MalformedError
    calls.start(name)
    if ahead in endings:
        calls.arguments.write("{}")
    elif layout.tags:
        yield from layout.tags.read(reader, calls.arguments, calls.schemas.get(name, {}))
    else:
        yield from copy_value(reader, calls.arguments)
    yield from _skip(reader, layout.after_arguments + layout.closing)


def _skip(reader: Reader, text: str) -> Reading[None]:
    pieces = _PIECE.findall(text)
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        # A bare word goes with its marker, or the "function" of DeepSeek's header could be taken from a name.
        if piece.isalpha() and following:
            yield from reader.accept(piece + following)
        else:
            yield from reader.accept(piece)
