"""Delivers a tool call whole or not at all, since clients complete unfinished JSON by themselves and run it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ktray.api.body import json_object
from ktray.chat.conversation import CallArguments, CallStart, Content, Part, Thought
from ktray.messages.generation import Logprobs


@dataclass(frozen=True)
class Call:
    name: str
    text: str  # The arguments, as a complete JSON object.


class ScoredToken(NamedTuple):
    token: int
    logprobs: Logprobs


AnswerPart = Thought | Content | Call


class WholeCalls:
    """Holds each call of one answer until it has ended. One that is damaged or cut short becomes content."""

    def __init__(self) -> None:
        self.has_called, self._has_content = False, False
        self._name = ""
        self._held: list[CallArguments | ScoredToken] = []

    def push(self, parts: Iterable[Part | ScoredToken], last: bool) -> list[AnswerPart | ScoredToken]:
        """Tokens keep their places among the parts, but those inside a whole call are left out."""
        ready: list[AnswerPart | ScoredToken] = []
        for part in parts:
            if isinstance(part, CallStart):
                ready += self._release()
                self._name = part.name
            elif isinstance(part, CallArguments) or (isinstance(part, ScoredToken) and self._name):
                self._held.append(part)
            else:
                ready += [*self._release(), part]
                self._has_content |= isinstance(part, Content)
        return ready + self._release() if last else ready

    def _release(self) -> list[AnswerPart | ScoredToken]:
        name, held = self._name, self._held
        if not name:
            return []
        self._name, self._held = "", []
        pieces = {index: each.text for index, each in enumerate(held) if isinstance(each, CallArguments)}
        as_text = [Content(each.text) if isinstance(each, CallArguments) else each for each in held]
        if json_object(arguments := "".join(pieces.values())) is None:
            gap, self._has_content = "\n\n" if self._has_content else "", True
            return [Content(f"{gap}Unfinished call of {name}: "), *as_text]
        self.has_called = True
        return [Call(name, arguments), *as_text[max(pieces) + 1 :]]
