"""The grammars that hold an answer to its schema or its choice of tools."""

import functools
from collections.abc import Collection

from llguidance import LLTokenizer

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.schemas import Schema, attempts
from ktray.chat.conversation import Chat, Tool
from ktray.chat.errors import TextError
from ktray.chat.grammar_tokenizer import grammar_tokenizer
from ktray.chat.lark import Lark, either, fault, json_value, literal
from ktray.chat.prompt import offered_tools
from ktray.chat.schema_limits import excess
from ktray.chat.vocabulary import Vocabulary

_GAP = r"/[ \n]{1,2}/?"  # models leave a blank line after their reasoning


class Grammars:
    def __init__(self, vocabulary: Vocabulary, end_tokens: Collection[int]) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocabulary, self._end_tokens)

    def for_json(self, schema: Schema) -> str:
        grammar = Lark().grammar(f"{_GAP} {json_value(schema)}")
        if cause := excess(schema) or fault(grammar, self._tokenizer):
            if "retriev" in cause:
                cause = "a $ref points outside it, and none is fetched; put what it names under $defs"
            elif "coerce_one_of" in cause:
                cause = "the branches of a oneOf may overlap; use anyOf"
            raise TextError(f"the JSON schema cannot be enforced: {cause}", "schema")
        return grammar

    def for_chat(self, chat: Chat, call_format: CallFormat) -> str | None:
        choice, lark = chat.tool_choice, Lark()
        tools = [choice] if isinstance(choice, Tool) else offered_tools(chat)
        if choice == "required" and not tools:
            raise TextError("a tool call is required, but there are no tools", "tools")
        if choice not in ("auto", "none"):
            start = f"{_GAP} {_calls(lark, call_format.layout, tools, chat.parallel_calls and choice == 'required')}"
        elif chat.schema is not None:
            if chat.continues and chat.messages and chat.messages[-1].content.strip():
                raise TextError("a JSON schema holds for a whole answer, so it cannot continue a message", "schema")
            grammar = self.for_json(chat.schema)
            if not tools:
                return grammar
            start = (
                f"{_GAP} ({json_value(chat.schema)} | {_calls(lark, call_format.layout, tools, chat.parallel_calls)})"
            )
        else:
            return None
        grammar = lark.grammar(start)
        if cause := fault(grammar, self._tokenizer):
            raise TextError(f"calls of these tools cannot be enforced: {cause}", "tools")
        return grammar


def _calls(lark: Lark, layout: Layout, tools: Collection[Tool], several: bool) -> str:
    call = lark.rule(either(layout.call_rule(lark, tool.name, _enforceable(layout, tool)) for tool in tools))
    more = f"({literal(layout.separator)} {call})*" if several else ""
    return f"{literal(layout.opening)} {call} {more} {literal(layout.closing)}"


def _enforceable(layout: Layout, tool: Tool) -> Schema:
    """One odd parameter among an agent's many tools must not fail every request."""
    for schema in attempts(tool.parameters):
        lark = Lark()
        if not (cause := excess(schema) or fault(lark.grammar(layout.call_rule(lark, tool.name, schema)))):
            return schema
    raise TextError(f"calls of {tool.name} cannot be enforced: {cause}", "tools")
