"""The grammars that hold an answer to its schema, its choice of tools or a client's own grammar."""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from ktray.chat.calls.call_format import CallFormat, Layout
from ktray.chat.calls.schemas import Schema, attempts
from ktray.chat.conversation import Chat, Tool
from ktray.chat.errors import TextError
from ktray.chat.gbnf import gbnf_as_lark
from ktray.chat.grammar_tokenizer import grammar_tokenizer
from ktray.chat.grammar_trial import trial_error
from ktray.chat.lark import Lark, either, fault, json_value, literal, plain_cause
from ktray.chat.prompt import offered_tools
from ktray.chat.schema_limits import PatternBudget, excess
from ktray.chat.vocabulary import Vocabulary

_GAP = r"/[ \n]{1,2}/?"  # models leave a blank line after their reasoning


@dataclass(frozen=True)
class ChatWithGrammar(Chat):
    """Its answer follows a client's own grammar, in place of a schema or tools."""

    grammar: str = ""


def grammar_for_text(source: str) -> str:
    """`source` is GBNF, or else Lark."""
    is_lark = "::=" not in source and re.search(r"^[ \t]*\??start[ \t]*:", source, re.MULTILINE)
    return _tried(source if is_lark else gbnf_as_lark(source))


def grammar_for_regex(regex: str) -> str:
    return _tried(f"start: /{regex_to_lark(regex, '')}/")


def grammar_for_choices(choices: Collection[str]) -> str:
    return _tried("start: CHOICE\nCHOICE: " + either(literal(choice) or '""' for choice in choices))


def grammar_for_spaced_json(schema: Schema, space: str) -> str:
    """`space` is a regular expression for what may stand between two JSON tokens."""
    if cause := excess(schema):
        raise TextError(f"the JSON schema cannot be enforced: {cause}")
    return _tried(f"start: {json_value(schema, space=space)}")


@functools.lru_cache(16)
def _tried(lark: str) -> str:
    grammar = LLMatcher.grammar_from_lark(lark)
    if error := trial_error(grammar):
        raise TextError(f"the grammar cannot be enforced: {plain_cause(error)}")
    return grammar


class Grammars:
    def __init__(self, vocabulary: Vocabulary, end_tokens: Collection[int]) -> None:
        self._vocabulary, self._end_tokens = vocabulary, end_tokens

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocabulary, self._end_tokens)

    def for_json(self, schema: Schema) -> str:
        grammar = "" if (cause := excess(schema)) else Lark().grammar(f"{_GAP} {json_value(schema)}")
        if cause := cause or fault(grammar, self._tokenizer):
            if "retriev" in cause:
                cause = "a $ref points outside it, and none is fetched; put what it names under $defs"
            elif "coerce_one_of" in cause:
                cause = "the branches of a oneOf may overlap; use anyOf"
            raise TextError(f"the JSON schema cannot be enforced: {cause}", "schema")
        return grammar

    def for_chat(self, chat: Chat, call_format: CallFormat) -> str | None:
        if isinstance(chat, ChatWithGrammar):
            return chat.grammar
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
    budget = PatternBudget()  # of the trials, which repeat a tool's work when they fail
    call = lark.rule(either(layout.call_rule(lark, tool.name, _enforceable(layout, tool, budget)) for tool in tools))
    more = f"({literal(layout.separator)} {call})*" if several else ""
    return f"{literal(layout.opening)} {call} {more} {literal(layout.closing)}"


def _enforceable(layout: Layout, tool: Tool, budget: PatternBudget) -> Schema:
    """One odd parameter among an agent's many tools must not fail every request."""
    for schema in attempts(tool.parameters):
        lark = Lark(budget)
        if not (cause := excess(schema) or fault(lark.grammar(layout.call_rule(lark, tool.name, schema)))):
            return schema
    raise TextError(f"calls of {tool.name} cannot be enforced: {cause}", "tools")
