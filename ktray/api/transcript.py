"""Builds a conversation of text from messages that may have several parts, and media among them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ktray.api.body import Fields
from ktray.api.errors import ApiError
from ktray.chat.conversation import Message, ToolCall

Role = Literal["system", "developer", "user", "assistant", "tool"]
Verbosity = Literal["low", "medium", "high", "auto"]
MAX_MESSAGES = 20_000

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_VERBOSITY = {"low": "Keep your answers short.", "high": "Give thorough, detailed answers."}
# Claude Code's first line. It differs in every request, so no prefix would ever be found again.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Piece(Fields):
    """A part of a message's content."""

    type: Annotated[str, Field(max_length=60, pattern=r"^[A-Za-z0-9_.-]+$")] = "text"
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_text(self) -> "Piece":
        if self.type in _TEXT_TYPES and self.text is None:
            raise ValueError("a text part needs a text")
        return self

    @property
    def words(self) -> str | None:
        """None for media."""
        return self.refusal if self.text is None else self.text


def as_parts(value: Any) -> Any:
    if not isinstance(value, str | list):
        raise ValueError("must be a string or a list of parts")
    return [{"text": value}] if isinstance(value, str) else value


Pieces = Annotated[
    list[Piece], Field(fail_fast=True), BeforeValidator(as_parts, json_schema_input_type=list[Piece] | str)
]


def text_of(pieces: Sequence[Piece]) -> str:
    placeholder = "[{} omitted: this model reads only text]"
    return "\n".join(placeholder.format(piece.type) if piece.words is None else piece.words for piece in pieces)


class Transcript:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._answer: list[Message] = []  # the pieces of the newest message
        self._refusal: ApiError | None = None
        self._awaits_text = False  # the newest message is media alone, and its question may come as the next

    def add(self, role: Role, pieces: Sequence[Piece], param: str = "messages", **fields: Any) -> None:
        """`fields` are those of a `Message`, and `param` names the pieces in the request."""
        self._end_answer()
        role, text = "system" if role == "developer" else role, text_of(pieces)
        if role == "system":
            text = _BILLING_LINE.sub("", text)
            if not text:
                return
        elif role != "assistant":  # which as the last message is only the beginning of the answer
            # Only what the user has just sent is refused. Anything older would be resent, and refused, for ever.
            # Where a tool's result cannot hold an image, agents put that in a user's message right after it.
            is_own = role == "user" and not (self._messages and self._messages[-1].role == "tool")
            media = next((piece.type for piece in pieces if is_own and piece.words is None), None)
            message = f"{param}: {media} is not supported, since this model reads only text"
            if media or not (is_own and self._awaits_text):
                self._refusal = ApiError(message, param, "unsupported_content") if media else None
            self._awaits_text = bool(media) and not any((piece.words or "").strip() for piece in pieces)
        else:
            self._awaits_text = False
        self._messages.append(Message(role, text, **fields))

    def add_to_answer(self, content: str = "", reasoning: str = "", calls: Sequence[ToolCall] = ()) -> None:
        """For protocols in which one answer is several items."""
        self._answer.append(Message("assistant", content, reasoning, calls))

    def messages(self, verbosity: Verbosity = "medium") -> list[Message]:
        self._end_answer()
        if self._refusal:
            raise self._refusal
        if not self._messages:
            raise ApiError("the conversation is empty", "messages")
        if wish := _VERBOSITY.get(verbosity):
            first, *rest = self._messages
            if first.role == "system":
                return [replace(first, content=f"{first.content}\n\n{wish}"), *rest]
            return [Message("system", wish), first, *rest]
        return self._messages

    def _end_answer(self) -> None:
        pieces, self._answer = self._answer, []
        if pieces:
            calls = [call for piece in pieces for call in piece.tool_calls]
            content, reasoning = (
                "".join(piece.content for piece in pieces),
                "".join(piece.reasoning for piece in pieces),
            )
            self.add("assistant", [Piece(text=content)], reasoning=reasoning, tool_calls=calls)


def is_unfinished(messages: Sequence[Message]) -> bool:
    """Whether the last is the beginning of the answer."""
    return messages[-1].role == "assistant" and not messages[-1].tool_calls
