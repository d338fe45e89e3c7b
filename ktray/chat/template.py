"""Chat templates, in the dialect of Jinja that `transformers` defines."""

import copy
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from ktray.chat.errors import TextError
from ktray.errors import ModelError

Turn = dict[str, Any]  # a message as a template sees it


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source, self._variables = source, variables
        # No request replaces these: they may be repeated for each message, so a long one would multiply.
        self._tokens = {name: value for name, value in variables.items() if name.endswith("_token")}
        # Kimi's template appends to a list, so the sandbox is not the immutable one, and templates get copies.
        sandbox = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            self._template = sandbox.from_string(source)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is invalid at line {error.lineno}: {error.message}; give another with "
                "--chat-template"
            ) from None

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        given = {"messages": list(turns), "tools": list(tools) or None, "add_generation_prompt": add_generation_prompt}
        try:
            context = copy.deepcopy(
                {"documents": None, **self._variables, **(variables or {}), **self._tokens, **given}
            )
            return self._template.render(context)
        except Exception as error:  # a template is the model's own program and may fail in any way
            raise TextError(f"the chat template refused these messages: {error}", "messages") from None

    def probe(
        self, turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]] = (), variables: Mapping[str, Any] | None = None
    ) -> str:
        """For finding out what a template does. A refusal gives no text."""
        try:
            return self.render(turns, tools, variables)
        except TextError:
            return ""


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
