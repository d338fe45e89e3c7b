"""Tells an example from a real call, where a call stands in code or after a stray tag.

Models leave code unclosed and mention tags in prose, so a call is an example only if what seems to be open around it
is closed after it.
"""

from collections.abc import Sequence
from dataclasses import replace

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.calls.trial import Verdict, read_calls
from ktray.chat.code_blocks import CodeBlocks
from ktray.chat.conversation import Tool
from ktray.chat.reader import Reader, Reading


class Examples:
    def __init__(self, call_format: CallFormat, reader: Reader, tools: Sequence[Tool]) -> None:
        self._format, self._reader, self._tools = call_format, reader, tools
        self.code = CodeBlocks()
        self.has_stray_marker = False  # It may belong to a damaged call, whose arguments may quote other calls.
        self._only_calls_remain = False
        tags = call_format.layout.tags
        inner_tags = (*call_format.markers, *(tags.after_value.split() if tags else ()))
        self._call_remnants = tuple(tag for tag in inner_tags if tag not in call_format.openers)
        # The position and the result of the last search for each set of marks, so that no text is searched twice.
        self._searches: dict[tuple[str, ...], tuple[int, str]] = {}

    def judge(self) -> Reading[Verdict]:
        """Judges the calls that come next, and leaves the reader where it was.

        Here a verdict `is_damaged` only if the damaged call may be a real one.
        """
        reader, start, closers = self._reader, self._reader.position, self.code.closers()
        if self._only_calls_remain or not (closers or self.has_stray_marker):
            return Verdict(True, start)
        if self.code.has_only_opened:
            verdict = yield from read_calls(self._format, reader, self._tools, fenced=True)
            self._only_calls_remain = verdict.is_real and (yield from reader.at_end()) and not reader.cut_short
            reader.rewind(start)
            if self._only_calls_remain:
                return verdict
        verdict = yield from read_calls(self._format, reader, self._tools)
        reader.rewind(start)
        if verdict.is_damaged:
            self.has_stray_marker = True
            return replace(verdict, is_damaged=not (closers and (yield from self._find(tuple(closers)))))
        return replace(verdict, is_real=verdict.end > start and not (yield from self._is_enclosed(closers)))

    def _is_enclosed(self, closers: list[str]) -> Reading[bool]:
        """One or two backticks reach only to the end of their line. What a limit cut short might have been closed."""
        searches = [(closer,) if len(closer) == 3 else (closer, "\n") for closer in closers]
        for marks in [*searches, self._call_remnants] if self.has_stray_marker else searches:
            mark = yield from self._find(marks)
            if mark != "\n" and (mark or self._reader.cut_short):
                return True
        return False

    def _find(self, marks: tuple[str, ...]) -> Reading[str]:
        """The first of `marks` that is still to come outside whole calls, or nothing."""
        reader, start, openers = self._reader, self._reader.position, self._format.openers
        position, mark = self._searches.get(marks, (-1, ""))
        if position < start:
            while (mark := (yield from reader.until((*marks, *openers), lambda _: None))) in openers:
                after_opener = reader.position + len(mark)
                end = (yield from read_calls(self._format, reader, self._tools)).end
                reader.rewind(max(end, after_opener))
                yield from reader.space()
            self._searches[marks] = reader.position, mark
            reader.rewind(start)
        return mark
