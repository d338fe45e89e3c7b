"""A JSON object between tags: Qwen3, and any model whose template has no format that is known."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.envelope import AFTER_NAME, BEFORE_NAME, read_envelope
from ktray.chat.reader import Reader, Reading

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def _read(_: Layout, reader: Reader, calls: CallWriter) -> Reading[None]:
    yield from reader.expect(_OPEN)
    yield from read_envelope(reader, calls)
    yield from reader.accept(_CLOSE)


FORMAT = CallFormat(
    re.compile(_OPEN),
    Layout(f"{_OPEN}\n{BEFORE_NAME}", AFTER_NAME, f"}}\n{_CLOSE}", separator="\n"),
    _read,
    openers=(_OPEN,),
    markers=(_OPEN, _CLOSE),
)
