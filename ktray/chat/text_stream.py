"""Turns generated tokens into text, one token at a time, with work that does not grow with the answer."""

import codecs
from collections.abc import Callable, Sequence


def whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, and JavaScript leaves one where it cuts a string. It becomes U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Decoder:
    """Releases whole characters. One that the answer leaves unfinished is dropped."""

    def __init__(self, drop_space: bool) -> None:
        """`drop_space` removes one space that begins the text."""
        self._drop_space = drop_space
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def push(self, piece: bytes) -> str:
        if self._drop_space and piece:
            piece, self._drop_space = piece.removeprefix(b" "), False
        return self._decode(piece)


class StopFilter:
    """Releases what cannot begin a stop string, and nothing from the first one on."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped: str | None = None
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        if self.stopped:
            return ""
        text = self.flush() + text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.stopped = min(found)
            return text[:start]
        safe = next(index for index in range(len(text) + 1) if self._may_begin_stop(text[index:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held for a stop string that never came."""
        held, self._held = self._held, ""
        return held

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class TextStream:
    def __init__(self, piece: Callable[[int], bytes], stops: Sequence[str], drop_space: bool = False) -> None:
        self._piece, self._decoder, self._stops = piece, Decoder(drop_space), StopFilter(stops)

    @property
    def stopped(self) -> str | None:
        """The stop string just before which the text has ended."""
        return self._stops.stopped

    def push(self, token: int) -> str:
        return self._stops.push(self._decoder.push(self._piece(token)))

    def finish(self) -> str:
        return self._stops.flush()
