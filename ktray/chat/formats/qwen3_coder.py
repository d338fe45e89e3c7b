"""Qwen3-Coder: an element for the function, and one for each parameter."""

import re

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.headed import read_headed
from ktray.chat.calls.tags import Tags

FORMAT = CallFormat(
    re.compile("<parameter="),
    Layout(
        "<tool_call>\n<function=",
        ">\n",
        "</function>\n</tool_call>",
        separator="\n",
        tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    ),
    read_headed,
    openers=("<tool_call>", "<function="),  # models tend to forget the outer tag
    markers=("<tool_call>", "</tool_call>"),
)
