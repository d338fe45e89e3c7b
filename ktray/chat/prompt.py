"""A conversation made ready for the engine, with what is needed to read its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# Where an answer begins: at a new turn, inside or just after a think block, or in the midst of a message's content.
Start = Literal["turn", "reasoning", "after_reasoning", "content"]


@dataclass(frozen=True)
class ChatPrompt:
    tokens: Sequence[int]
    grammar: str | None = None  # for llguidance, of what follows any reasoning
    start: Start = "turn"

    @property
    def in_reasoning(self) -> bool:
        return self.start == "reasoning"
