"""Follows the Markdown of an answer's content, to tell whether the next text stands in code."""

import re

# Indents and the marks of lists and quotations may come before a fence.
_FENCE = re.compile(r"(?:[\s>*+-]|\d+[.)])*+(?P<run>`{3,}|~{3,})(?P<language>[^`]*)")
_BACKTICKS = re.compile(r"`+")
_LONE_BACKTICKS = re.compile(r"\s*`*\s*")


class CodeBlocks:
    def __init__(self) -> None:
        self._line: list[str] = []  # the pieces of the unfinished line
        self._fences: list[str] = []  # the runs that opened the blocks around it
        self._has_text = False  # Some finished line is neither blank nor a fence.
        self._block_has_text = False
        self._block_is_example = False

    def push(self, text: str) -> None:
        *ends, rest = text.split("\n")
        for end in ends:
            self._finish_line("".join([*self._line, end]))
            self._line.clear()
        self._line.append(rest)

    @property
    def in_code(self) -> bool:
        """Whether a fenced block is open, or a span of backticks within the line."""
        line = "".join(self._line)
        if self._fences:
            return len(self._fences) > 1 or not self._closes_block(line)
        opener = ""
        for run in _BACKTICKS.findall(line):
            opener = "" if run == opener else opener or run
        return bool(opener)

    @property
    def has_text(self) -> bool:
        """Whether the content so far is more than the opening of code."""
        line = "".join(self._line)
        return self._has_text or not (_LONE_BACKTICKS.fullmatch(line) or _FENCE.fullmatch(line))

    @property
    def in_example(self) -> bool:
        """Whether a call here is known to be an example: it begins a block after prose, or follows another example."""
        begins_block = not self._block_has_text and not "".join(self._line).strip()
        return bool(self._fences) and (self._block_is_example or (self._has_text and begins_block))

    def note_example(self) -> None:
        self._block_is_example = bool(self._fences)

    def _finish_line(self, line: str) -> None:
        fence = _FENCE.fullmatch(line)
        if self._fences and self._closes_block(line):
            self._fences.pop()
            self._block_is_example &= bool(self._fences)
        elif fence and not self._fences:
            self._fences, self._block_has_text = [fence["run"]], False
        elif fence and fence["run"] == self._fences[-1]:
            # Models nest blocks without making the outer fence longer, and DeepSeek-R1 puts a tag after the inner one.
            if fence["language"][:1].isalpha():
                self._fences.append(fence["run"])
            elif len(self._fences) > 1:
                self._fences.pop()
        if line.strip() and not fence:
            self._has_text = self._block_has_text = True

    def _closes_block(self, line: str) -> bool:
        """Models also put the closing fence at the end of the last line of code."""
        return line.rstrip().endswith(self._fences[-1])
