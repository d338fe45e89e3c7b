"""Granite 3: a marker, and a JSON list of calls."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.envelope import AFTER_NAME, BEFORE_NAME, read_envelope
from ktray.chat.reader import Reader, Reading

_MARKER = "<|tool_call|>"
_OPENERS = (_MARKER, "<tool_call>", "<function_call>")  # the 1B model writes the others, whatever its prompt shows


def _read(_: Layout, reader: Reader, calls: CallWriter) -> Reading[None]:
    marked = bool((yield from reader.accept(*_OPENERS)))
    listed = yield from reader.accept("[")
    yield from read_envelope(reader, calls, marked)
    while listed and (following := (yield from reader.accept(",", "}", "]"))) in (",", "}"):  # it miscounts braces
        if following == ",":
            yield from read_envelope(reader, calls)
    yield from reader.accept("</tool_call>", "</function_call>")


FORMAT = CallFormat(
    re.compile(re.escape(_MARKER)),
    Layout(BEFORE_NAME, AFTER_NAME, "}", opening=f"{_MARKER}[", separator=", ", closing="]"),
    _read,
    openers=_OPENERS,
    markers=(_MARKER,),
    unmarked=("[", "{"),
    results=lambda texts: [{"role": "tool", "content": text} for text in texts],
)
