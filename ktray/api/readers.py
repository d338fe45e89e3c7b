"""Turns one answer's tokens into parts, with what a request asks to be done to its content."""

from collections.abc import Sequence
from typing import Protocol

from ktray.api.unique_items import UniqueItems
from ktray.chat.calls.schemas import Schema
from ktray.chat.codec import Codec
from ktray.chat.conversation import CallStart, Content, Part
from ktray.chat.text_stream import TokenStopFilter


class Reader(Protocol):
    @property
    def stopped(self) -> str | None:
        """The stop string that has ended the answer."""

    def push(self, token: int) -> list[Part]: ...

    def finish(self, cut_short: bool) -> list[Part]: ...


class PlainReader:
    """For a completion, all of which is content."""

    def __init__(self, codec: Codec, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._text = codec.text_stream(stops, prompt)

    @property
    def stopped(self) -> str | None:
        return self._text.stopped

    def push(self, token: int) -> list[Part]:
        return _content(self._text.push(token))

    def finish(self, cut_short: bool) -> list[Part]:
        return _content(self._text.finish())


class LateStopReader:
    """Looks for stop strings only after `min_tokens`. The reader that it wraps has none."""

    def __init__(self, reader: Reader, stops: TokenStopFilter, min_tokens: int) -> None:
        self._reader, self._stops, self._tokens_owed = reader, stops, min_tokens

    @property
    def stopped(self) -> str | None:
        return self._stops.stopped

    def push(self, token: int) -> list[Part]:
        self._tokens_owed -= 1
        stand_in = self._stops.stand_in(token) if self._tokens_owed < 0 else ""
        return self._until_stop(_content(stand_in) + self._reader.push(token))

    def finish(self, cut_short: bool) -> list[Part]:
        return self._until_stop(self._reader.finish(cut_short)) + _content(self._stops.flush())

    def _until_stop(self, parts: list[Part]) -> list[Part]:
        if self._tokens_owed >= 0:
            return parts
        kept: list[Part] = []
        for part in parts:
            if isinstance(part, Content):
                kept += _content(self._stops.push(part.text))
            elif not self.stopped:
                kept += [*_content(self._stops.flush()), part] if isinstance(part, CallStart) else [part]
        return kept


class SetReader:
    """For an answer whose schema has `uniqueItems`."""

    def __init__(self, reader: Reader, schema: Schema) -> None:
        self._reader, self._items = reader, UniqueItems(schema)

    @property
    def stopped(self) -> str | None:
        return self._reader.stopped

    def push(self, token: int) -> list[Part]:
        return self._without_repeats(self._reader.push(token))

    def finish(self, cut_short: bool) -> list[Part]:
        return self._without_repeats(self._reader.finish(cut_short)) + _content(self._items.finish())

    def _without_repeats(self, parts: list[Part]) -> list[Part]:
        edited = (_content(self._items.push(part.text)) if isinstance(part, Content) else [part] for part in parts)
        return [part for each in edited for part in each]


def _content(text: str) -> list[Part]:
    return [Content(text)] if text else []
