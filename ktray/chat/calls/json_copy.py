"""Copies JSON as it is generated, and mends the slips that have only one meaning."""

import json
import re
from typing import Any

from ktray.chat.reader import MalformedError, Reader, Reading, Sink

SCALAR = re.compile(r"[\w.+-]*")
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_VALID_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNESCAPED = re.compile(r'[^"\\]*')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_DEEPEST = 64  # every level is a generator that each token passes through


class JsonWriter:
    def __init__(self, sink: Sink) -> None:
        self.write = sink
        self.closers: list[str] = []

    def open(self, text: str, closer: str) -> None:
        self.write(text)
        self.closers.append(closer)

    def characters(self, text: str) -> None:
        """Of the open string."""
        self.write(dump(text)[1:-1])

    def close(self) -> None:
        self.write(self.closers.pop())


def dump(value: Any, allow_nan: bool = True) -> str:
    """Half a surrogate pair stays escaped, since UTF-8 cannot hold it."""
    return json.dumps(value, ensure_ascii=False, allow_nan=allow_nan).encode(errors="backslashreplace").decode()


def copy_value(reader: Reader, out: JsonWriter, lead: str = "") -> Reading[None]:
    """`lead` is the comma and key before the value, which are written only once there is one.

    Spacing becomes that of templates. Raw line ends, unknown escapes, trailing commas and Python's literals are mended.
    """
    yield from reader.space()
    first = yield from reader.peek()
    if first == '"':
        out.open(lead + reader.take(1), '"')
        yield from _copy_characters(reader, out)
    elif first in ("{", "[") and len(out.closers) < _DEEPEST:
        out.open(lead + reader.take(1), "}" if first == "{" else "]")
        yield from _copy_members(reader, out)
    else:
        word = yield from reader.word(SCALAR)
        if not _VALID_SCALAR.fullmatch(word := PYTHON_LITERALS.get(word, word)):
            raise MalformedError
        out.write(lead + word)


def read_value(reader: Reader) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(reader, JsonWriter(pieces.append))
    try:
        return json.loads("".join(pieces))
    except ValueError:  # an integer of thousands of digits
        raise MalformedError from None


def read_key(reader: Reader) -> Reading[str]:
    """Takes the colon too."""
    yield from reader.expect('"')
    pieces: list[str] = []
    out = JsonWriter(pieces.append)
    out.open('"', '"')
    yield from _copy_characters(reader, out)
    yield from reader.expect(":")
    return json.loads("".join(pieces))


def _copy_members(reader: Reader, out: JsonWriter) -> Reading[None]:
    closer, comma = out.closers[-1], ""
    while not (yield from reader.accept(closer)):
        key = f"{dump((yield from read_key(reader)))}: " if closer == "}" else ""
        yield from copy_value(reader, out, comma + key)
        if (yield from reader.expect(",", closer)) == closer:
            break
        comma = ", "
    out.close()


def _copy_characters(reader: Reader, out: JsonWriter) -> Reading[None]:
    while True:
        yield from reader.run(_UNESCAPED, out.characters)
        if (yield from reader.sees('"')):
            reader.take(1)
            return out.close()
        if not (ahead := (yield from reader.peek(6 if (yield from reader.sees("\\u")) else 2))):
            raise MalformedError
        if escape := _ESCAPE.match(ahead):
            out.write(reader.take(escape.end()))
        else:
            out.characters(reader.take(1))
