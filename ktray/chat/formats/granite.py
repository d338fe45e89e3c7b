"""Granite 3: a marker, and a JSON list of calls."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.envelope import AFTER_NAME, BEFORE_NAME, read_envelopes

_MARKER = "<|tool_call|>"
_OPENERS = (_MARKER, "<tool_call>", "<function_call>")  # the 1B model writes the others, whatever its prompt shows


FORMAT = CallFormat(
    re.compile(re.escape(_MARKER)),
    Layout(BEFORE_NAME, AFTER_NAME, "}", opening=f"{_MARKER}[", separator=", ", closing="]"),
    read_envelopes,
    openers=_OPENERS,
    markers=(_MARKER,),
    unmarked=("[", "{"),
    results=lambda texts, _: [{"role": "tool", "content": text} for text in texts],
)
