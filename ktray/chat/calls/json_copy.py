"""Copies JSON as it is generated, and mends the slips that have only one meaning."""

import json
import re
from typing import Any

from ktray.chat.calls.backslashes import has_one_reading
from ktray.chat.reader import MalformedError, Reader, Reading, Sink

SCALAR = re.compile(r"[\w.+-]*")
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}
_VALID_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_QUOTES = ('"', "'")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in _QUOTES}
_JSON_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PYTHON_ESCAPE = re.compile(r"\\('|x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_ESCAPE_LENGTHS = {"\\u": 6, "\\x": 4, "\\U": 10}
_DEEPEST = 64  # every level is a generator that each token passes through


class JsonWriter:
    def __init__(self, sink: Sink) -> None:
        self.write = sink
        self.closers: list[str] = []
        self.is_python = False  # A single quote has shown that the text is Python's, whose escapes differ.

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

    Spacing becomes that of templates. Raw line ends, unknown escapes, trailing commas, and Python's literals and
    single quotes are mended.
    """
    yield from reader.space()
    first = yield from reader.peek()
    if first in _QUOTES:
        yield from _copy_string(reader, out, lead)
    elif first in ("{", "[") and len(out.closers) < _DEEPEST:
        yield from copy_members(reader, out, lead)
        out.close()
    else:
        word = yield from reader.word(SCALAR)
        if not _VALID_SCALAR.fullmatch(word := PYTHON_LITERALS.get(word, word)):
            raise MalformedError
        out.write(lead + word)


def read_value(reader: Reader) -> Reading[Any]:
    pieces: list[str] = []
    yield from copy_value(reader, JsonWriter(pieces.append))
    return _parse("".join(pieces))


def mend(text: str) -> str:
    """Makes valid JSON of a whole text, or raises `MalformedError`."""
    pieces: list[str] = []
    reader = Reader()
    reader.feed(text)
    reader.ended = True
    next(copy_value(reader, JsonWriter(pieces.append)), None)
    if text[reader.position :].strip():
        raise MalformedError
    return "".join(pieces)


def parse_mended(text: str) -> Any:
    return _parse(mend(text))


def read_key(reader: Reader) -> Reading[str]:
    """Takes the colon too."""
    yield from reader.space()
    if not (yield from reader.sees(*_QUOTES)):
        raise MalformedError
    key = yield from read_value(reader)
    yield from reader.expect(":")
    return key


def copy_members(reader: Reader, out: JsonWriter, lead: str = "") -> Reading[None]:
    """Copies the object or array that comes next, and leaves it to the caller to close the copy."""
    opener = reader.take(1)
    closer = "}" if opener == "{" else "]"
    out.open(lead + opener, closer)
    keys: set[str] = set()
    comma = ""
    while not (yield from reader.accept(closer)):
        label = ""
        if closer == "}":
            out.is_python |= bool((yield from reader.sees_after_space("'")))
            if (key := (yield from read_key(reader))) in keys:  # Two objects have run together.
                raise MalformedError
            keys.add(key)
            label = f"{dump(key)}: "
        yield from copy_value(reader, out, comma + label)
        if (yield from reader.expect(",", closer)) == closer:
            break
        comma = ", "


def _parse(text: str) -> Any:
    try:
        value = json.loads(text)
        dump(value, allow_nan=False)
    except ValueError:  # an integer of thousands of digits, or a number that overflows a float
        raise MalformedError from None
    return value


def _copy_string(reader: Reader, out: JsonWriter, lead: str) -> Reading[None]:
    quote = reader.take(1)
    out.is_python |= quote == "'"
    out.open(lead + '"', '"')
    start, decoded, has_unknown_escape = reader.position, set[str](), False
    while True:
        yield from reader.run(_UNESCAPED[quote], out.characters)
        if (yield from reader.sees(quote)):
            if has_unknown_escape and not has_one_reading(reader.since(start), decoded):
                raise MalformedError
            reader.take(1)
            return out.close()
        if not (ahead := (yield from reader.peek(_ESCAPE_LENGTHS.get((yield from reader.peek(2)), 2)))):
            raise MalformedError
        if escape := _JSON_ESCAPE.match(ahead):
            out.write(reader.take(escape.end()))
        elif out.is_python and (escape := _PYTHON_ESCAPE.match(ahead)):
            out.characters(reader.take(escape.end()).encode().decode("unicode_escape"))
        else:
            out.characters(reader.take(1))
            has_unknown_escape = True
        if escape:
            decoded.add(ahead[1])
