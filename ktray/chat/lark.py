"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ktray.chat.errors import TextError

ANY_TEXT = "/(?s:.*)/"
# Enough to indent, and too little for a small model to loop on.
_JSON_SPACE = r" |\n[ \t]{0,24}"
# References let a small schema stand for a huge grammar.
_MOST_SIZE, _LEAST_SIZE = 1 << 23, 1 << 9  # in characters: of all definitions, and what each counts for


class Lark:
    """Collects the definitions that expressions refer to."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by expression
        self._size = 0

    def rule(self, expression: str) -> str:
        return self._define("r", expression)

    def terminal(self, expression: str) -> str:
        """Only terminals can be intersected and negated."""
        return self._define("T", expression)

    def grammar(self, start: str) -> str:
        lines = [f"start: {start}", *(f"{name}: {expression}" for expression, name in self._names.items())]
        return LLMatcher.grammar_from_lark("\n".join(lines).encode(errors="replace").decode())

    def _define(self, kind: str, expression: str) -> str:
        self._size += max(len(expression), _LEAST_SIZE)
        if self._size > _MOST_SIZE:
            raise TextError(
                "the tools' schemas are too large to enforce; leave the choice of tool to the model", "tools"
            )
        return self._names.setdefault(expression, f"{kind}{len(self._names)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def without(text: str) -> str:
    """For a terminal: anything that does not hold `text`."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(text)} {ANY_TEXT})"


def json_value(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """`lenient` ignores the keywords that llguidance does not know."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": _JSON_SPACE, "lenient": lenient}})


def fault(grammar: str, tokenizer: LLTokenizer | None = None) -> str:
    """Why llguidance refuses a grammar, without its listing of the source. Nothing if it does not."""
    message = LLMatcher.validate_grammar(grammar, tokenizer)
    cause = re.sub(r"\Aat \S+ (failed to compile JSON schema: )?|\n +\d+ \|.*", "", message, flags=re.DOTALL)
    return " ".join(plain_cause(cause).split())[:500]


def plain_cause(message: str) -> str:
    """llguidance reports its own panics as errors, whose Rust source paths and backtraces tell a client nothing."""
    if re.search(r"\bpanic(:|ked\b)", message):
        return "the grammar engine failed on it; look for an extreme number, length or pattern"
    return message
