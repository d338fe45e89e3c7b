"""Turns generated tokens into text, one token at a time."""

import codecs
from collections.abc import Callable, Sequence


class TextStream:
    """Releases only what can no longer change: whole characters that cannot begin a stop string.

    The work per token does not grow with the length of the answer.
    """

    def __init__(
        self, piece: Callable[[int], bytes], stops: Sequence[str], opening: str = "", drop_space: bool = False
    ) -> None:
        """`opening` goes first, and is not searched for stops. `drop_space` removes one space that begins the text."""
        self.stopped = False  # a stop string has appeared, and the text ended just before it
        self._piece, self._opening, self._drop_space = piece, opening, drop_space
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._stops = [stop for stop in stops if stop]
        self._beginnings = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self._held = ""

    def push(self, token: int) -> str:
        piece = self._piece(token)
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        opening, self._opening = self._opening, ""
        return opening + self._release(self._decode(piece))

    def finish(self) -> str:
        """What was held for a stop string that never came. An unfinished character is dropped."""
        return self._opening + self._held

    def _release(self, text: str) -> str:
        if not self._stops:
            return text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(starts)]
        safe = next((index for index in range(len(text)) if text[index:] in self._beginnings), len(text))
        self._held = text[safe:]
        return text[:safe]
