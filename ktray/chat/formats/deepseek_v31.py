"""DeepSeek-V3.1: a section of calls, each a name and a JSON object."""

import re
from collections.abc import Sequence

from ktray.chat.calls.call_format import CallFormat, Layout, Mark
from ktray.chat.calls.headed import read_headed
from ktray.chat.calls.json_copy import dump
from ktray.chat.conversation import Tool


def marker(words: str) -> str:
    return "<\uff5c" + "\u2581".join(["tool", *words.split()]) + "\uff5c>"


SECTION, SECTION_END, CALL, CALL_END, SEPARATOR = MARKERS = tuple(
    map(marker, ("calls begin", "calls end", "call begin", "call end", "sep"))
)


def declare(layout: Layout, tools: Sequence[Tool], _: Mark) -> str:
    """The wording of DeepSeek-V3.1's model card."""
    entries = (
        f"### {tool.name}\nDescription: {tool.description}\n\nParameters: {dump(dict(tool.parameters))}\n\n"
        for tool in tools
    )
    call = f"{layout.before_name}tool_call_name{layout.after_name}tool_call_arguments{layout.after_arguments}"
    chaining = "put each on a new line" if layout.separator else "chain them directly without separators or spaces"
    return (
        f"## Tools\nYou have access to the following tools:\n\n{''.join(entries)}"
        "IMPORTANT: ALWAYS adhere to this exact format for tool use:\n"
        f"{layout.opening}{call}{{additional_tool_calls}}{layout.closing}\n\n"
        "Where:\n"
        "- `tool_call_name` must be an exact match to one of the available tools\n"
        "- `tool_call_arguments` must be valid JSON that strictly follows the tool's Parameters Schema\n"
        f"- For multiple tool calls, {chaining}"
    )


FORMAT = CallFormat(
    re.compile(SECTION),
    Layout(CALL, SEPARATOR, CALL_END, opening=SECTION, closing=SECTION_END),
    read_headed,
    openers=(SECTION, CALL),
    markers=MARKERS,
    declare=declare,
)
