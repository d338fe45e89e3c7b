"""Turns the tokens of a chat's answer into its parts, with work per token that does not grow with the answer."""

from collections.abc import Callable, Mapping

from ktray.chat.answer_parser import AnswerParser
from ktray.chat.conversation import CallStart, Content, Part
from ktray.chat.text_stream import Decoder, TokenStopFilter


class AnswerStream:
    """Stop strings are looked for in content alone."""

    def __init__(
        self,
        parser: AnswerParser,
        piece: Callable[[int], bytes],
        markers: Mapping[int, str],
        stops: TokenStopFilter,
        drop_space: bool,
    ) -> None:
        self._parser, self._piece, self._markers = parser, piece, markers
        self._decoder, self._stops = Decoder(drop_space), stops

    @property
    def stopped(self) -> str | None:
        """The stop string just before which the answer has ended. `finish` may still find one."""
        return self._stops.stopped

    def push(self, token: int) -> list[Part]:
        shown = token in self._markers and self._parser.wants_markers
        if not shown and not self._parser.in_reasoning and (stand_in := self._stops.stand_in(token)):
            return self._push_control_token(stand_in)
        piece = self._markers[token].encode() if shown else self._piece(token)
        return self._release(self._parser.feed(self._decoder.push(piece)))

    def finish(self, cut_short: bool) -> list[Part]:
        """`cut_short` unless the model ended the answer itself."""
        return self._release(self._parser.finish(cut_short)) + _content(self._stops.flush())

    def _push_control_token(self, stand_in: str) -> list[Part]:
        """If it completes a stop string, it ends the answer as an end token would, so a call before it is kept."""
        parts = _content(self._stops.push(self._parser.take_space() + stand_in))
        if self.stopped:
            parts += _content(self._stops.flush()) + self._parser.finish(cut_short=False)
        return parts

    def _release(self, parts: list[Part]) -> list[Part]:
        released: list[Part] = []
        for part in parts:
            if self.stopped:
                break
            match part:
                case Content(text):
                    released += _content(self._stops.push(text))
                case CallStart():
                    released += [*_content(self._stops.flush()), part]
                case _:
                    released.append(part)
        return released


def _content(text: str) -> list[Part]:
    return [Content(text)] if text else []
