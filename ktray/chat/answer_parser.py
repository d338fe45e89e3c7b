"""Tells an answer's reasoning, content and tool calls apart, as its text arrives."""

import functools
from collections.abc import Callable

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.calls.trial import try_in_reasoning
from ktray.chat.conversation import Content, Part, Thought
from ktray.chat.examples import Examples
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
        self.in_reasoning, self._after_call = prompt.in_reasoning, False
        self._examples = Examples(call_format, self._reader, prompt.tools)
        self._examples.code.push(prompt.continued_text)
        self._are_calls_real = False  # A trial in the reasoning has shown that nothing but calls is left.
        # What follows a damaged call may be part of its arguments, and later calls may depend on it.
        self._follows_damaged_call = False
        self._reading = self._read()

    @property
    def wants_markers(self) -> bool:
        """Under a schema, the grammar has taken them for text."""
        return bool(self._prompt.tools) or (self._prompt.is_json and not self.in_reasoning)

    def take_space(self) -> str:
        """The whitespace after the content so far, which is otherwise held in case a call follows."""
        if self._after_call or self._calls.is_unfinished:
            return ""
        space, self._space = "".join(self._space), []
        return space

    def feed(self, text: str) -> list[Part]:
        self._reader.feed(text)
        next(self._reading, None)
        parts = self._parts.copy()
        self._parts.clear()
        return parts

    def finish(self, cut_short: bool) -> list[Part]:
        """A call that is cut short stays unfinished, so that no client takes half an argument for the whole."""
        self._reader.ended, self._reader.cut_short = True, cut_short
        return self.feed("")

    def _read(self) -> Reading[None]:
        reader, start = self._reader, self._prompt.start
        if self.in_reasoning or (start == "turn" and (yield from reader.accept(OPEN))):
            yield from self._read_reasoning()
        elif start == "after_reasoning" or self._prompt.is_json:
            yield from reader.space()
        # Under a schema the answer is all calls or all JSON, and the JSON may quote a marker.
        if self._prompt.tools and (not self._prompt.is_json or (yield from reader.sees(*self._format.openers))):
            yield from self._read_with_calls()
        else:
            yield from reader.until((), lambda text: self._parts.append(Content(text)))

    def _read_reasoning(self) -> Reading[None]:
        reader, self.in_reasoning = self._reader, True
        if self._prompt.start != "amid_reasoning":
            yield from reader.accept(OPEN)  # R1 may repeat the tag that its prompt ends with
            yield from reader.space()
        hidden = self._hidden if self._prompt.tools else ()
        # Under a grammar, the real calls come after the reasoning.
        openers = self._format.openers if self._prompt.tools and not self._prompt.grammar else ()
        think = functools.partial(self._pass_on, Thought)
        text_until = 0  # A trial has shown that no call begins before this position of the reader.
        while marker := (yield from reader.until((CLOSE, *openers, *hidden), think)):
            if marker in openers and reader.position >= text_until:
                verdict = yield from try_in_reasoning(self._format, reader, self._prompt.tools)
                self._are_calls_real, text_until = verdict.is_real, verdict.end
                if verdict.is_real:
                    break
                if verdict.is_damaged:  # What looks like a later call may be part of its arguments.
                    openers = ()
            reader.take(len(marker))
            if marker == CLOSE:
                break
            if marker not in hidden:
                think(marker)
        self.in_reasoning = False
        self._space.clear()
        yield from reader.space()

    def _read_with_calls(self) -> Reading[None]:
        reader, openers, layout = self._reader, self._format.openers, self._format.layout
        if self._format.unmarked and self._prompt.start != "content":
            self._space.append((yield from reader.space()))
            if (yield from reader.sees(*self._format.unmarked)):
                yield from self._try_calls()
        while marker := (yield from reader.until((*openers, *self._format.markers, *self._hidden), self._say)):
            if marker in openers and not self._follows_damaged_call and (yield from self._read_calls_or_example()):
                continue
            reader.take(len(marker))
            is_quoted = bool(self._examples.code.closers())
            self._examples.has_stray_marker |= not is_quoted and marker not in layout.after_arguments + layout.closing
            if is_quoted or marker not in self._hidden:
                self._say(marker)
        if (space := "".join(self._space)) and not self._after_call:
            self._parts.append(Content(space))

    def _read_calls_or_example(self) -> Reading[bool]:
        """If neither starts, the reader is back where it was."""
        if self._are_calls_real:
            return (yield from self._try_calls())
        verdict = yield from self._examples.judge()
        if verdict.is_real:
            return (yield from self._try_calls())
        self._follows_damaged_call = verdict.is_damaged
        if example := self._reader.take(verdict.end - self._reader.position):
            self._after_call = False
            self._examples.code.push("example")  # Its own line ends and backticks are no part of the Markdown.
            self._pass_on(Content, example)
        return bool(example)

    def _try_calls(self) -> Reading[bool]:
        """If none starts, the reader is back where it was."""
        reader, calls = self._reader, self._calls
        start, before = reader.position, calls.count
        try:
            yield from self._format.read(self._format, reader, calls)
        except MalformedError:
            reader.rewind(max(start, calls.passed_on))
        if calls.count == before:
            return False
        self._space.clear()
        self._after_call, self._follows_damaged_call = True, calls.is_unfinished
        if self._are_calls_real:
            yield from reader.accept(CLOSE)
        elif reader.cut_short:
            rest = yield from reader.peek_rest()
            if calls.is_unfinished or any(marker.startswith(rest.strip()) for marker in self._format.markers):
                reader.take(len(rest))  # The limit came within the call, so this is no content.
        return True

    def _say(self, text: str) -> None:
        self._after_call = self._after_call and text.isspace()
        self._examples.code.push(text)
        self._pass_on(Content, text)

    def _pass_on(self, kind: Callable[[str], Part], text: str) -> None:
        if words := text.rstrip():
            self._parts.append(kind("".join(self._space) + words))
            self._space.clear()
        self._space.append(text[len(words) :])
