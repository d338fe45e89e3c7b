"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ktray.chat.errors import TextError
from ktray.chat.schema_limits import PatternBudget
from ktray.chat.schema_rewrites import rewritten, subschemas

ANY_TEXT = "/(?s:.*)/"
# Enough to indent, and too little for a small model to loop on.
_JSON_SPACE = r" |\n[ \t]{0,24}"
# References let a small schema stand for a huge grammar.
_MOST_SIZE, _LEAST_SIZE = 1 << 23, 1 << 9  # in characters: of all definitions, and what each counts for


class Lark:
    """Collects the definitions that expressions refer to."""

    def __init__(self, budget: PatternBudget | None = None) -> None:
        self._budget = budget or PatternBudget()
        self._names: dict[str, str] = {}  # by expression
        self._size = 0

    def rule(self, expression: str) -> str:
        return self._define("r", expression)

    def terminal(self, expression: str) -> str:
        """Only terminals can be intersected and negated."""
        return self._define("T", expression)

    def json_argument(self, schema: Mapping[str, Any]) -> str:
        """For a tool's arguments, or for one of them."""
        self._budget.spend(schema)
        return json_value(schema, lenient=True)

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


def json_value(schema: Mapping[str, Any], lenient: bool = False, space: str = _JSON_SPACE) -> str:
    """`lenient` ignores the keywords that llguidance does not know. `space` is what may stand between two tokens."""
    schema = rewritten(schema)
    options: dict[str, Any] = {"whitespace_pattern": space} if space else {"whitespace_flexible": False}
    if any(part.get("patternProperties") for part in subschemas(schema)):
        options["json_allowed_escapes"] = 'nrbtf\\"'  # a name that is spelt with \u would slip past its pattern
    return "%json " + json.dumps({**schema, "x-guidance": options | {"lenient": lenient}})


def fault(grammar: str, tokenizer: LLTokenizer | None = None) -> str:
    """Why llguidance refuses a grammar. Nothing if it does not."""
    return plain_cause(LLMatcher.validate_grammar(grammar, tokenizer))


def plain_cause(message: str) -> str:
    """A message of llguidance's, fit for a client: without its listing of the source, its state or a Rust panic."""
    cause = re.sub(
        r"\Aat \S+ (failed to compile JSON schema: )?|\n( +\d+ \||<[a-z-]+>).*", "", message, flags=re.DOTALL
    )
    if re.search(r"\bpanic(:|ked\b)", cause):
        return "it is too large, or has an extreme number, length or pattern"
    if cause.startswith("NoExtension"):
        return "it allows the beginning of this answer, but no way to go on"
    return " ".join(cause.split())[:500]
