"""Lets a parser be written from top to bottom although its text arrives in pieces.

A parser is a generator that yields whenever it needs more text. No method decides before the text does, so where
the pieces were cut makes no difference.
"""

import functools
import io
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
        self.cut_short = False  # The text has ended at a limit, and not because the model ended it.
        self.position = 0  # the number of characters taken
        self._history = io.StringIO(newline="")  # all that was fed
        # The end of the history, from the position `_base` on. It holds at least what has not been taken.
        self._text, self._base = "", 0

    @property
    def _index(self) -> int:
        return self.position - self._base

    @property
    def _available(self) -> int:
        return len(self._text) - self._index

    def feed(self, text: str) -> None:
        self._text, self._base = self._text[self._index :] + text, self.position
        self._history.write(text)

    def rewind(self, position: int) -> None:
        self._reach_back(position)
        self.position = position

    def since(self, position: int) -> str:
        """The text that has been taken from `position` on."""
        self._reach_back(position)
        return self._text[position - self._base : self._index]

    def _reach_back(self, position: int) -> None:
        if position < self._base:
            self._base = self._history.seek(position)
            self._text = self._history.read()

    def replace_next(self, count: int, text: str) -> None:
        """Puts `text` in the place of the next `count` characters."""
        rest, self._text = self._text[self._index + count :], self._text[: self._index]
        self._history.truncate(self._history.seek(self.position))
        self.feed(text + rest)

    def take(self, count: int) -> str:
        taken = self._text[self._index : self._index + count]
        self.position += len(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """Shorter only at the end."""
        while self._available < count and not self.ended:
            yield
        return self._text[self._index : self._index + count]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of `literals` that comes next, or nothing."""
        for literal in filter(None, literals):
            while self._available < len(literal) and literal.startswith(self._text[self._index :]) and not self.ended:
                yield
            if self._text.startswith(literal, self._index):
                return literal
        return ""

    def peek_rest(self) -> Reading[str]:
        """Waits for the end, and returns all that has not been taken."""
        start = self.position
        while not self.ended:
            self.take(self._available)  # Otherwise every piece that is fed would copy all before it.
            yield
        self.rewind(start)
        return self._text[self._index :]

    def at_end(self) -> Reading[bool]:
        """Takes whitespace, and tells whether the text ends there."""
        yield from self.space()
        return not self._available

    def accept(self, *literals: str) -> Reading[str]:
        """Takes one of `literals` and the whitespace before it, or takes nothing."""
        start = self.position
        yield from self.space()
        if literal := (yield from self.sees(*literals)):
            return self.take(len(literal))
        self.rewind(start)
        return ""

    def sees_after_space(self, *literals: str) -> Reading[str]:
        start = self.position
        literal = yield from self.accept(*literals)
        self.rewind(start)
        return literal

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
            if (match := characters.match(self._text, self._index)) and match[0]:
                sink(self.take(len(match[0])))
            if self._available or self.ended:
                return
            yield

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text on up to the first marker, which is returned and not taken. Returns nothing at the end."""
        while True:
            match = _finder(markers, self.ended).search(self._text, self._index)
            if text := self.take(match.start() - self._index if match else self._available):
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
