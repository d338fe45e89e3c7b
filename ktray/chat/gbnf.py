"""Translates llama.cpp's GBNF into llguidance's Lark.

GBNF describes characters, but llguidance first cuts a text into terminals, greedily and without going back. Its own
converter makes a terminal of each rule that can be one, and so changes the language: after `[a-z]+`, a following "s"
is never seen. Here a grammar without recursion becomes a single terminal. In any other, each character is a terminal of
its own, which costs about 70 ns for each token of the vocabulary wherever free text may follow.
"""

import graphlib
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ktray.chat.errors import TextError
from ktray.chat.lark import either, literal

_DEEPEST = 24  # llguidance's own parser takes little more
_SYMBOL = re.compile(
    r"""(?P<space>\s+|\#[^\r\n]*)
    |(?P<head>[\w-]+)\s*::=
    |(?P<name>[\w-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<repeat>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})
    |(?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass(frozen=True)
class _Symbol:
    kind: str  # the name of its group in `_SYMBOL`
    text: str
    line: int


def gbnf_as_lark(source: str) -> str:
    rules: dict[str, list[_Symbol]] = {}
    body: list[_Symbol] | None = None
    for symbol in _symbols(source):
        if symbol.kind == "head":
            body = rules[symbol.text] = []
        elif body is None:
            raise _error(symbol.line, "a grammar begins with a name and ::=")
        else:
            body.append(symbol)
    uses = _uses(rules)
    by_character = _is_recursive(uses)
    names = {name: f"{'r' if by_character else 'T'}{index}" for index, name in enumerate(uses)}
    lines = [f"{names[name]}: {_Rule(rules[name], names, by_character).whole()}" for name in uses]
    return "\n".join([f"start: {names['root']}", *lines])


def _symbols(source: str) -> Iterator[_Symbol]:
    at, line = 0, 1
    while at < len(source):
        if not (match := _SYMBOL.match(source, at)) or not (kind := match.lastgroup):
            raise _error(line, f"cannot read {source[at : at + 20]!r}")
        if kind != "space":
            yield _Symbol(kind, match[kind], line)
        at, line = match.end(), line + match[0].count("\n")


def _uses(rules: dict[str, list[_Symbol]]) -> dict[str, set[str]]:
    """The rules that `root` leads to, each with those that it names."""
    if "root" not in rules:
        raise TextError("the grammar has no rule named root")
    uses: dict[str, set[str]] = {}
    pending = ["root"]
    while pending:
        if (name := pending.pop()) not in uses:
            named = [symbol for symbol in rules[name] if symbol.kind == "name"]
            if unknown := next((symbol for symbol in named if symbol.text not in rules), None):
                raise _error(unknown.line, f"the rule {unknown.text[:60]} is not defined")
            uses[name] = {symbol.text for symbol in named}
            pending += [symbol.text for symbol in named]
    return uses


def _is_recursive(uses: dict[str, set[str]]) -> bool:
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return True
    return False


class _Rule:
    """Reads one rule's symbols, and returns Lark expressions."""

    def __init__(self, symbols: list[_Symbol], names: dict[str, str], by_character: bool) -> None:
        self._rest, self._names, self._by_character = deque(symbols), names, by_character

    def whole(self) -> str:
        expression = self._alternatives(0)
        if self._rest:
            raise _error(self._rest[0].line, "a ) closes nothing")
        return expression

    def _alternatives(self, depth: int) -> str:
        sequences = [self._sequence(depth)]
        while self._takes("|"):
            sequences.append(self._sequence(depth))
        return either(sequences)

    def _sequence(self, depth: int) -> str:
        items = []
        while self._rest and not self._sees("|", ")"):
            item, repeats = self._item(self._rest.popleft(), depth), 0
            while self._rest and self._rest[0].kind == "repeat":
                symbol, repeats = self._rest.popleft(), repeats + 1
                _check_depth(symbol, depth + repeats)
                times = "".join(symbol.text.split())
                is_never = not item or re.fullmatch(r"\{0+(,0+)?\}", times)
                item = "" if is_never else f"({item}){times}" if repeats > 1 else item + times
            items.append(item)
        return " ".join(filter(None, items)) or '""'

    def _item(self, symbol: _Symbol, depth: int) -> str:
        match symbol.kind, symbol.text:
            case "name", name:
                return self._names[name]
            case "text", text:
                characters = [_character(each, symbol) for each in re.findall(_CHARACTER, text, re.DOTALL)]
                if self._by_character and len(characters) > 1:
                    return f"({' '.join(map(literal, characters))})"
                return literal("".join(characters))
            case "set", members:
                return _character_set(members, symbol)
            case "mark", ".":
                return "/(?s:.)/"
            case "mark", "(":
                _check_depth(symbol, depth + 1)
                group = self._alternatives(depth + 1)
                if not self._takes(")"):
                    raise _error(symbol.line, "a ( is never closed")
                return group
        raise _error(symbol.line, f"{symbol.text} follows nothing that could be repeated")

    def _sees(self, *marks: str) -> bool:
        return bool(self._rest) and self._rest[0].kind == "mark" and self._rest[0].text in marks

    def _takes(self, mark: str) -> bool:
        return self._sees(mark) and bool(self._rest.popleft())


def _character_set(members: str, symbol: _Symbol) -> str:
    """Every character is written as its number, since a regular expression gives many of them a meaning."""
    spans = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", members.removeprefix("^"), re.DOTALL)
    written = ("-".join(f"\\x{{{ord(_character(end, symbol)):x}}}" for end in span if end) for span in spans)
    return f"/[{'^' * members.startswith('^')}{''.join(written)}]/"


def _character(written: str, symbol: _Symbol) -> str:
    if len(written) == 1:
        return written
    if len(written) == 2 and (written[1] in _ESCAPES or not written[1].isalnum()):
        return _ESCAPES.get(written[1], written[1])
    if len(written) > 2 and ((number := int(written[2:], 16)) < 0xD800 or 0xE000 <= number <= 0x10FFFF):
        return chr(number)
    raise _error(symbol.line, f"{written} stands for no character")


def _check_depth(symbol: _Symbol, depth: int) -> None:
    if depth > _DEEPEST:
        raise _error(symbol.line, f"groups and repeats may be nested {_DEEPEST} deep")


def _error(line: int, cause: str) -> TextError:
    return TextError(f"the grammar is not valid GBNF, in line {line}: {cause}")
