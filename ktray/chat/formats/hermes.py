"""A JSON object between tags: Qwen3, and any model whose template has no format that is known."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.envelope import AFTER_NAME, BEFORE_NAME, read_envelopes

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


FORMAT = CallFormat(
    re.compile(_OPEN),
    Layout(f"{_OPEN}\n{BEFORE_NAME}", AFTER_NAME, f"}}\n{_CLOSE}", separator="\n"),
    read_envelopes,
    openers=(_OPEN,),
    markers=(_OPEN, _CLOSE),
)
