from collections.abc import Callable, Sequence

from ktray.chat.conversation import Content, Part, Thought
from ktray.chat.prompt import ChatPrompt
from ktray.chat.reader import Reader, Reading
from ktray.chat.text_stream import Decoder, StopFilter
from ktray.chat.thinking import CLOSE, OPEN


class AnswerStream:
    def __init__(
        self, piece: Callable[[int], bytes], prompt: ChatPrompt, stops: Sequence[str], drop_space: bool
    ) -> None:
        self._piece, self._decoder, self._stops = piece, Decoder(drop_space), StopFilter(stops)
        self._reader, self._space = Reader(), ""
        self._parts: list[Part] = []
        self._reading = self._read(prompt)

    @property
    def stopped(self) -> str | None:
        return self._stops.stopped

    def push(self, token: int) -> list[Part]:
        self._reader.feed(self._decoder.push(self._piece(token)))
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        self._reader.ended = True
        next(self._reading, None)
        return self._parts + ([Content(held)] if (held := self._stops.flush()) else [])

    def _read(self, prompt: ChatPrompt) -> Reading[None]:
        reader = self._reader
        if prompt.in_reasoning or (prompt.start == "turn" and (yield from reader.accept(OPEN))):
            yield from reader.space()
            reader.take(len((yield from reader.until((CLOSE,), self._think))))
            yield from reader.space()
        yield from reader.until((), self._say)

    def _think(self, text: str) -> None:
        text = self._space + text
        self._space = text[len(text.rstrip()) :]
        if text.rstrip():
            self._parts.append(Thought(text.rstrip()))

    def _say(self, text: str) -> None:
        if text := self._stops.push(text):
            self._parts.append(Content(text))
