"""Kimi-K2: a section of calls, each headed by an id that holds its name."""

import re

from ktray.chat.calls.call_format import INDEX, CallFormat, Layout
from ktray.chat.calls.headed import read_headed

_SECTION, _SECTION_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_CALL, _ARGUMENTS, _CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"

FORMAT = CallFormat(
    re.compile(re.escape(_SECTION)),
    Layout(f"{_CALL}functions.", f":{INDEX}{_ARGUMENTS}", _CALL_END, opening=_SECTION, closing=_SECTION_END),
    read_headed,
    openers=(_SECTION, _CALL),
    markers=(_SECTION, _SECTION_END, _CALL, _ARGUMENTS, _CALL_END),
    call_id="functions.{name}:{index}",  # shown a client's own ids, the model imitates them and names no tool
)
