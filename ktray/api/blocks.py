"""Groups an answer's parts into blocks: a thought, a run of content or a tool call."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ktray.api.whole_calls import AnswerPart, Call
from ktray.chat.conversation import Thought

Kind = Literal["thought", "content", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""  # of the tool
    pieces: list[str] = field(default_factory=list)
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for its ids

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["open", "grow", "close"], Block]  # what a block grew by is its last piece


class Blocks:
    def __init__(self, parts: Iterable[AnswerPart] = ()) -> None:
        self.all: list[Block] = []
        self.open: Block | None = None
        for _ in self.add(parts):
            pass

    def add(self, parts: Iterable[AnswerPart], last: bool = False) -> Iterator[Change]:
        for part in parts:
            kind: Kind = "call" if isinstance(part, Call) else "thought" if isinstance(part, Thought) else "content"
            if self.open is None or self.open.kind != kind:
                yield from self._close()
                self.open = Block(kind, len(self.all), part.name if isinstance(part, Call) else "")
                self.all.append(self.open)
                yield "open", self.open
            self.open.pieces.append(part.text)
            yield "grow", self.open
            if kind == "call":
                yield from self._close()
        if last:
            yield from self._close()

    def text_of(self, kind: Kind) -> str:
        return "".join(block.text for block in self.all if block.kind == kind)

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.all if block.kind == "call"]

    def _close(self) -> Iterator[Change]:
        block, self.open = self.open, None
        if block:
            yield "close", block
