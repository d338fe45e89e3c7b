"""Turns generated tokens into text, one token at a time, with work that does not grow with the answer."""

import codecs
from collections.abc import Callable, Mapping, Sequence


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


class TokenStopFilter:
    """Also finds stop strings that spell control tokens, although those add no text.

    Such a token passes through a first filter as one lone surrogate, which no decoded text holds. So a stop string
    matches it only by its whole spelling. A second filter looks at the text alone.
    """

    def __init__(self, stops: Sequence[str], hidden: Mapping[int, str]) -> None:
        """`hidden` has the spellings of the tokens that add no text."""
        all_stops = "\0".join(stops)
        named = [token for token, spelling in hidden.items() if spelling and spelling in all_stops]
        named.sort(key=lambda token: -len(hidden[token]))  # One spelling may hold another.
        self._stand_ins = {token: chr(0xD800 + number) for number, token in enumerate(named)}
        self._without_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._originals: dict[str, str] = {}
        for stop in stops:
            rewritten = stop
            for token, stand_in in self._stand_ins.items():
                rewritten = rewritten.replace(hidden[token], stand_in)
            if rewritten != stop:
                self._originals[rewritten] = stop
        self._with_tokens, self._text_only = StopFilter([*self._originals]), StopFilter(stops)

    @property
    def stopped(self) -> str | None:
        return self._text_only.stopped or self._originals.get(self._with_tokens.stopped or "")

    def stand_in(self, token: int) -> str:
        """What to push for a token that a stop string spells. For any other token it is empty."""
        return self._stand_ins.get(token, "")

    def push(self, text: str) -> str:
        return self._text_only.push(self._with_tokens.push(text).translate(self._without_stand_ins))

    def flush(self) -> str:
        """What was held for a stop string that never came."""
        held = self._with_tokens.flush().translate(self._without_stand_ins)
        return self._text_only.push(held) + self._text_only.flush()


class TextStream:
    def __init__(self, piece: Callable[[int], bytes], stops: TokenStopFilter, drop_space: bool = False) -> None:
        self._piece, self._decoder, self._stops = piece, Decoder(drop_space), stops

    @property
    def stopped(self) -> str | None:
        """The stop string just before which the text has ended."""
        return self._stops.stopped

    def push(self, token: int) -> str:
        return self._stops.push(self._stops.stand_in(token) or self._decoder.push(self._piece(token)))

    def finish(self) -> str:
        return self._stops.flush()
