"""The description of one way to write tool calls."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.json_copy import dump
from ktray.chat.calls.schemas import Schema
from ktray.chat.calls.tags import Tags
from ktray.chat.conversation import Tool
from ktray.chat.lark import Lark, literal
from ktray.chat.reader import Reader, Reading

INDEX = "{index}"  # in `after_name`, the number of the call
Call = tuple[str, Mapping[str, Any]]
Mark = Callable[[str], str]  # makes the spellings of tokens in the format's own text stand for those tokens


@dataclass(frozen=True)
class Layout:
    """The text around the names and arguments of a turn's calls, as the model was taught it."""

    before_name: str
    after_name: str
    after_arguments: str
    opening: str = ""
    separator: str = ""
    closing: str = ""
    tags: Tags | None = None  # without them, arguments are a JSON object

    def render(self, calls: Sequence[Call]) -> str:
        arguments = self.tags.render if self.tags else dump
        texts = (
            self.before_name + name + self.after_name.replace(INDEX, str(index)) + arguments(values)
            for index, (name, values) in enumerate(calls)
        )
        return self.opening + self.separator.join(text + self.after_arguments for text in texts) + self.closing

    def marked(self, mark: Mark) -> "Layout":
        texts: dict[str, Any] = {name: mark(text) for name, text in vars(self).items() if isinstance(text, str)}
        return replace(self, **texts, tags=self.tags and Tags(*map(mark, astuple(self.tags))))

    def call_rule(self, lark: Lark, name: str, schema: Schema) -> str:
        before_index, numbered, after_index = self.after_name.partition(INDEX)
        head = literal(self.before_name + name + before_index) + (" /[0-9]{1,6}/ " if numbered else "")
        arguments = self.tags.rule(lark, schema) if self.tags else lark.json_argument(schema)
        return f"{head}{literal(after_index)} {arguments} {literal(self.after_arguments)}"


def declaration(tool: Tool) -> dict[str, Any]:
    """In OpenAI's shape, which templates expect."""
    function = {"name": tool.name, "description": tool.description, "parameters": dict(tool.parameters)}
    return {"type": "function", "function": function}


def _declare(layout: Layout, tools: Sequence[Tool], mark: Mark) -> str:
    lines = [mark("<tools>"), *(dump(declaration(tool)) for tool in tools), mark("</tools>")]
    listing, example = "\n".join(lines), layout.render([("tool_name", {"parameter_name": "value"})])
    return f"# Tools\n\nYou can call these tools:\n{listing}\n\nWrite each call like this:\n{example}"


def _results(texts: Sequence[str], mark: Mark) -> list[dict[str, str]]:
    before, after = mark("<tool_response>\n"), mark("\n</tool_response>")
    return [{"role": "user", "content": "\n".join(before + text + after for text in texts)}]


@dataclass(frozen=True)
class CallFormat:
    signature: re.Pattern[str]  # found in the source of its templates
    layout: Layout
    read: Callable[["CallFormat", Reader, CallWriter], Reading[None]]  # from an opener on, at least one call
    openers: tuple[str, ...]
    markers: tuple[str, ...]  # all that a vocabulary may have as control tokens
    unmarked: tuple[str, ...] = ()  # with which a call that has no opener may begin an answer
    dialects: Mapping[str, Layout] = field(default_factory=dict)  # other layouts, by a text in their templates

    # For what the template does not render.
    declare: Callable[[Layout, Sequence[Tool], Mark], str] = _declare
    results: Callable[[Sequence[str], Mark], list[dict[str, str]]] = _results
    own_history: bool = False  # its templates get earlier calls or results wrong

    call_id: str = ""  # the form of ids, with {name} and {index}, where the model reads them
    variables: Mapping[str, Any] = field(default_factory=dict)  # defaults for the template
