"""Tells an answer's reasoning, content and tool calls apart, as its text arrives."""

from collections.abc import Callable

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.conversation import Content, Part, Thought
from ktray.chat.prompt import ChatPrompt
from ktray.chat.reader import MalformedError, Reader, Reading
from ktray.chat.thinking import CLOSE, OPEN


class AnswerParser:
    def __init__(self, prompt: ChatPrompt, call_format: CallFormat, hidden: tuple[str, ...]) -> None:
        """`hidden` are the markers that are control tokens, and so no part of any content."""
        self._prompt, self._format, self._hidden = prompt, call_format, hidden
        self._reader = Reader()
        self._parts: list[Part] = []
        self._calls = CallWriter(self._reader, self._parts.append, prompt.tools, prompt.parallel_calls)
        self._space: list[str] = []  # held, because it is dropped before a tag
        self._reasoning, self._after_call = prompt.in_reasoning, False
        self._calls_before: int | None = None  # the count when the call being read began
        self._reading = self._read()

    @property
    def wants_markers(self) -> bool:
        """Under a schema, the grammar has taken them for text."""
        return not self._reasoning and (bool(self._prompt.tools) or self._prompt.is_json)

    def feed(self, text: str) -> list[Part]:
        self._reader.feed(text)
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        """A call that is cut short stays unfinished, so that no client takes half an argument for the whole."""
        if cut_short and self._calls_before is not None and self._calls.count > self._calls_before:
            return []
        self._reader.ended = True
        return self.feed("")

    def _read(self) -> Reading[None]:
        reader, start = self._reader, self._prompt.start
        if self._reasoning or (start == "turn" and (yield from reader.accept(OPEN))):
            yield from self._read_reasoning()
        elif start == "after_reasoning" or self._prompt.is_json:
            yield from reader.space()
        # Under a schema the answer is all calls or all JSON, and the JSON may quote a marker.
        if self._prompt.tools and (not self._prompt.is_json or (yield from reader.sees(*self._format.openers))):
            yield from self._read_with_calls()
        else:
            yield from reader.until((), lambda text: self._parts.append(Content(text)))

    def _read_reasoning(self) -> Reading[None]:
        reader, self._reasoning = self._reader, True
        if self._prompt.start != "amid_reasoning":
            yield from reader.accept(OPEN)  # R1 may repeat the tag that its prompt ends with
            yield from reader.space()
        reader.take(len((yield from reader.until((CLOSE,), lambda text: self._pass_on(Thought, text)))))
        self._reasoning = False
        self._space.clear()
        yield from reader.space()

    def _read_with_calls(self) -> Reading[None]:
        reader, openers = self._reader, self._format.openers
        if self._format.unmarked and self._prompt.start != "content":
            self._space.append((yield from reader.space()))
            if (yield from reader.sees(*self._format.unmarked)):
                yield from self._try_calls()
        while marker := (yield from reader.until((*openers, *self._hidden), self._say)):
            if marker not in openers or not (yield from self._try_calls()):
                reader.take(len(marker))
                if marker not in self._hidden:
                    self._say(marker)
        if (space := "".join(self._space)) and not self._after_call:
            self._parts.append(Content(space))

    def _try_calls(self) -> Reading[bool]:
        """If none starts, the reader is back where it was."""
        self._calls_before = before = self._calls.count
        self._reader.mark()
        try:
            yield from self._format.read(self._format.layout, self._reader, self._calls)
        except MalformedError:
            self._calls.abandon()
        self._reader.unmark()
        self._calls_before = None
        if self._calls.count > before:
            self._space.clear()
            self._after_call = True
        return self._calls.count > before

    def _say(self, text: str) -> None:
        self._after_call = self._after_call and text.isspace()
        self._pass_on(Content, text)

    def _pass_on(self, kind: Callable[[str], Part], text: str) -> None:
        if words := text.rstrip():
            self._parts.append(kind("".join(self._space) + words))
            self._space.clear()
        self._space.append(text[len(words) :])
