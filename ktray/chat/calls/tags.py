"""Arguments written between tags: strings as they are, and all else as JSON. Only the schema tells which is which."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from llguidance import regex_to_lark

from ktray.chat.calls.json_copy import PYTHON_LITERALS, dump
from ktray.chat.calls.schemas import Schema, properties, required, standalone, type_of, types, variants
from ktray.chat.lark import ANY_TEXT, Lark, either, literal, without

# Counting costs the lexer states for each character, and after some thousands it gives up in mid-answer.
_LONGEST_COUNTED = 512


@dataclass(frozen=True)
class Tags:
    before_key: str
    after_key: str
    after_value: str

    def render(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else dump(value) for key, value in arguments.items()}
        return "".join(self.before_key + key + self.after_key + text + self.after_value for key, text in texts.items())

    def rule(self, lark: Lark, schema: Schema) -> str:
        forms = [" ".join(self._parameters(lark, form, schema)) for form in variants(schema, schema)]
        return either(filter(None, forms)) + ("" if all(forms) else "?") if any(forms) else ""

    def _parameters(self, lark: Lark, form: Schema, root: Schema) -> Iterator[str]:
        for key, schema in properties(form).items():
            if schema is not False:
                values = either(rule for each in variants(schema, root) for rule in self._values(lark, each, root))
                optional = "" if key in required(form) else "?"
                yield f"({literal(self.before_key + key + self.after_key)} {lark.rule(values)}){optional}"

    def _values(self, lark: Lark, schema: Schema, root: Schema) -> Iterator[str]:
        """Each includes the closing tag, since the lexer could not tell otherwise where a string ends."""
        allowed, end = types(schema), literal(self.after_value)
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list) and listed:
            yield from (literal(text + self.after_value) for value in listed for text in _spellings(value))
            return
        if "string" in allowed:
            # Where the closing tag has its own line, a value may hold one within a line, as an XML file does.
            closer = self.after_value.rstrip()
            text = f"{without(closer)} & ~({literal(closer.strip())} {ANY_TEXT})"
            yield lark.terminal(f"({' & '.join([text, *_string_limits(schema)])}) {end}")
        for value in (True, False, None):
            if type_of(value) in allowed:
                yield from (literal(text + self.after_value) for text in _spellings(value))
        if others := sorted(allowed - {"string", "boolean", "null"}):
            yield f"{lark.json_argument(standalone({**schema, 'type': others}, root))} {end}"


def _spellings(value: Any) -> list[str]:
    """Qwen3-Coder's template writes Python's literals."""
    if isinstance(value, str):
        return [value]
    return [dump(value), str(value)] if str(value) in PYTHON_LITERALS else [dump(value)]


def _string_limits(schema: Schema) -> Iterator[str]:
    least, most = schema.get("minLength"), schema.get("maxLength")
    least = min(least, _LONGEST_COUNTED) if type(least) is int else 0
    most = most if type(most) is int and most <= _LONGEST_COUNTED else ""
    if least or most != "":
        yield f"/(?s:.{{{least},{most}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        before = "" if pattern.startswith("^") else ANY_TEXT
        after = "" if re.search(r"(?<!\\)\$\Z", pattern) else ANY_TEXT
        yield f"({before} /{regex_to_lark(pattern, 'dw')}/ {after})"
