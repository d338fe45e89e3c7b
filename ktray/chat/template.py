"""Chat templates, in the dialect of Jinja that `transformers` defines."""

import copy
import json
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from ktray.chat.errors import TextError
from ktray.chat.reserved_tokens import ReservedTokens
from ktray.chat.tokenizer import Tokenizer
from ktray.errors import ModelError

Turn = dict[str, Any]  # a message as a template sees it

_NOT_ASCII = re.compile(r"[^\x00-\x7e\ud800-\udfff]")  # Surrogates are the marks of reserved tokens.
_BEFORE_VALUE = r"(?=\Z|\{\w*\}|%s)"  # where a literal ends, or has a field for formatting
_QUESTION: Turn = {"role": "user", "content": "?"}


class ChatTemplate:
    """Renders text in which the template's own reserved tokens are marked, as `ReservedTokens` describes."""

    def __init__(self, source: str, variables: Mapping[str, Any], tokenizer: Tokenizer) -> None:
        self.source, self.reserved = source, ReservedTokens(tokenizer)
        self._needs_defaults = False
        self._compile(variables)
        self._needs_defaults = not self.probe([_QUESTION])
        # Some templates put tokens together, as in '<|' + role + '|>', so their beginnings must be marked too.
        if assembled := self._unmarked_tokens():
            self._compile(variables, assembled)
        # A token that the template makes in yet another way cannot be told from a client's, and the model needs it.
        if assembled and (untraceable := self._unmarked_tokens()):
            self.reserved = ReservedTokens(tokenizer, exempt=untraceable)
            self._compile(variables, assembled - untraceable)

    def _compile(self, variables: Mapping[str, Any], assembled: Collection[str] = ()) -> None:
        self._variables = {
            name: self.reserved.mark(value) if isinstance(value, str) else value for name, value in variables.items()
        }
        # No request replaces these: they may be repeated for each message, so a long one would multiply.
        self._tokens = {name: value for name, value in self._variables.items() if name.endswith("_token")}
        # Kimi's template appends to a list, so the sandbox is not the immutable one, and templates get copies.
        sandbox = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        try:
            tree = sandbox.parse(self.source)
            _mark_literals(tree, self.reserved, assembled)
            self._template = sandbox.from_string(tree)
        except TemplateSyntaxError as error:
            raise ModelError(
                f"the chat template is invalid at line {error.lineno}: {error.message}; give another with "
                "--chat-template"
            ) from None

    def _unmarked_tokens(self) -> set[str]:
        """Those that the template writes, unmarked, for conversations of every role."""
        function = {"name": "f", "description": "", "parameters": {}, "arguments": {"a": 1}}
        tool = {"id": "probe0000", "type": "function", "function": function}
        answer, system = {"role": "assistant", "content": "!"}, {"role": "system", "content": "."}
        call = answer | {"reasoning_content": "!", "tool_calls": [tool]}
        result = {"role": "tool", "content": "!", "tool_call_id": "probe0000", "name": "f"}
        texts = (
            self.probe(turns, tools, {"enable_thinking": thinking, "thinking": thinking})
            for turns in ([system, _QUESTION], [_QUESTION, answer, _QUESTION], [_QUESTION, call, result])
            for tools, thinking in (([], False), ([tool], True))
        )
        return self.reserved.unmarked_in("\n".join(texts))

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        given = {"messages": list(turns), "tools": list(tools) or None, "add_generation_prompt": add_generation_prompt}
        defaults: dict[str, Any] = {"documents": None}
        if self._needs_defaults:
            # Hermes's template loops over the tools even if there are none, and Firefunction's has its own variables.
            given["tools"] = list(tools)
            defaults |= {"functions": "[]", "datetime": f"{datetime.now():%b %d %Y}"}
        try:
            context = copy.deepcopy({**defaults, **self._variables, **(variables or {}), **self._tokens, **given})
            return self._template.render(context)
        except Exception as error:  # a template is the model's own program and may fail in any way
            cause = self.reserved.unmark(str(error))
            raise TextError(f"the chat template refused these messages: {cause}", "messages") from None

    def probe(
        self, turns: Sequence[Turn], tools: Sequence[Mapping[str, Any]] = (), variables: Mapping[str, Any] | None = None
    ) -> str:
        """For finding out what a template does. A refusal gives no text."""
        try:
            return self.render(turns, tools, variables)
        except TextError:
            return ""


def _mark_literals(tree: nodes.Template, reserved: ReservedTokens, assembled: Collection[str]) -> None:
    """Marks the reserved tokens in the template's text and strings, and the beginnings of those that it assembles."""
    literals: list[tuple[nodes.Node, str]] = [(node, "data") for node in tree.find_all(nodes.TemplateData)]
    literals += [(node, "value") for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    texts = [reserved.mark(getattr(node, field)) for node, field in literals]
    beginnings = set()
    for token in assembled:  # The longest beginning that the template has is the one that it completes.
        patterns = (re.escape(token[:length]) + _BEFORE_VALUE for length in range(len(token) - 1, 0, -1))
        beginnings.add(next((each for each in patterns if any(re.search(each, text) for text in texts)), "(?!)"))
    for (node, field), text in zip(literals, texts, strict=True):
        for beginning in beginnings:
            text = re.sub(beginning, lambda match: reserved.mark_start(match[0]), text)
        setattr(node, field, text)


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
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
