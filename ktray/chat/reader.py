"""Lets a parser be written from top to bottom although its text arrives in pieces.

A parser is a generator that yields whenever it needs more text. No method decides before the text does, so where
the pieces were cut makes no difference.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what its beginning promised."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self._text = ""
        self._taken: list[str] | None = None  # since the mark

    def feed(self, text: str) -> None:
        self._text += text

    def mark(self) -> None:
        self._taken = []

    def unmark(self) -> None:
        self._taken = None

    def rewind(self) -> None:
        """To the mark, which is removed."""
        self._text, self._taken = "".join(self._taken or ()) + self._text, None

    def take(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        if self._taken is not None:
            self._taken.append(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """Shorter only at the end."""
        while len(self._text) < count and not self.ended:
            yield
        return self._text[:count]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of `literals` that comes next, or nothing."""
        for literal in filter(None, literals):
            while len(self._text) < len(literal) and literal.startswith(self._text) and not self.ended:
                yield
            if self._text.startswith(literal):
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        """Takes one of `literals` and the whitespace before it, or takes nothing."""
        space = yield from self.space()
        if literal := (yield from self.sees(*literals)):
            return self.take(len(literal))
        self._text = space + self._text
        if self._taken is not None and space:
            self._taken = ["".join(self._taken)[: -len(space)]]
        return ""

    def expect(self, *literals: str) -> Reading[str]:
        if literal := (yield from self.accept(*literals)):
            return literal
        raise MalformedError

    def space(self) -> Reading[str]:
        return self.word(_SPACE)

    def word(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """`characters` is a class with a star."""
        while True:
            if (match := characters.match(self._text)) and match.end():
                sink(self.take(match.end()))
            if self._text or self.ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to the first marker, which is returned and not taken. Returns nothing at the end."""
        while True:
            match = _finder(markers, self.ended).search(self._text)
            if text := self.take(match.start() if match else len(self._text)):
                sink(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                return ""
            yield


@functools.cache
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Also finds what the next piece may make a marker of."""
    beginnings = () if ended else {marker[:length] for marker in markers for length in range(1, len(marker))}
    return re.compile("|".join([*map(re.escape, markers), *(rf"{re.escape(text)}\Z" for text in beginnings), "(?!)"]))
