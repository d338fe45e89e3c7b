"""Follows the Markdown of an answer's content, to tell whether the next text stands in code."""

import re

# Indents and the marks of lists and quotations may come before a fence.
_FENCE = re.compile(r"(?:[\s>*+-]|\d+[.)])*+(?P<run>`{3,}+|~{3,}+)[^`]*")
_UNDERLINE = re.compile(r"~{4,}\s*")  # of a heading, unless it is a fence
_BACKTICKS = re.compile(r"`+")
_OPENING = re.compile(r"\s*(?:``?|(?:`{3,}|~{3,})\w*)\s*")
_LONGEST_OPENING = 100


class CodeBlocks:
    def __init__(self) -> None:
        self._beginning = ""  # of the content
        self._line: list[str] = []  # the pieces of the unfinished line
        self._num_scanned = 0  # how many of them `_span` accounts for
        self._span = ""  # the backticks that are open within the line
        self._fence = ""  # the run that opened the block around the line
        # After a fence that may or may not be one, nobody knows which of the later ones open and which close.
        self._doubtful_fences: set[str] = set()

    def push(self, text: str) -> None:
        self._beginning += text[: _LONGEST_OPENING - len(self._beginning)]
        *ends, rest = text.split("\n")
        for end in ends:
            self._line.append(end)
            self._finish_line()
        if rest:
            self._line.append(rest)

    @property
    def has_only_opened(self) -> bool:
        """Whether the content so far is nothing but the opening of code."""
        return len(self._beginning) < _LONGEST_OPENING and bool(_OPENING.fullmatch(self._beginning))

    def closers(self) -> list[str]:
        """The backticks or tildes that would close the code that may be open. There are none outside code."""
        self._scan_line()
        # A backtick that seems to close a span may open one, if an earlier one was stray.
        last_backtick = "`" if self._line and self._line[-1].endswith("`") else ""
        return [run[:3] for run in (self._span or last_backtick, self._fence, *sorted(self._doubtful_fences)) if run]

    def _scan_line(self) -> None:
        for run in _BACKTICKS.findall("".join(self._line[self._num_scanned :])):
            self._span = "" if run == self._span else self._span or run
        self._num_scanned = len(self._line)

    def _finish_line(self) -> None:
        self._scan_line()
        line = "".join(self._line)
        text, fence = line.lstrip("> \t").rstrip(), _FENCE.fullmatch(line)
        if self._fence:
            if text.startswith(self._fence) and not text.strip(self._fence):
                self._fence = ""
            elif text.startswith(self._fence) or text.endswith(self._fence):
                # Models nest blocks without making the outer fence longer, and close them beside other text.
                self._doubtful_fences.add(self._fence[:3])
            elif fence and fence["run"][0] != self._fence[0]:  # The block around it may never be closed.
                self._doubtful_fences.add(fence["run"][:3])
        elif _UNDERLINE.fullmatch(line):
            self._doubtful_fences.add("~~~")
        elif fence:
            self._fence = fence["run"]
        elif len(self._span) >= 3:
            self._doubtful_fences.add(self._span[:3])
        self._line, self._num_scanned, self._span = [], 0, ""
