"""Finds the end of a value between tags, where nothing is escaped.

A value may hold tags of its own, as an XML file does, and a model may drop a tag. Where the text allows two readings,
neither is chosen: `MalformedError` leaves the call unfinished. The examples here are in Qwen3-Coder's format.
"""

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass

from ktray.chat.calls.call_format import Layout
from ktray.chat.calls.tags import Tags
from ktray.chat.reader import MalformedError

_NAME = r"[^\n<>]{1,256}"
_KEY = r"[\w.-]{1,256}+"
_LAST_CLOSING_TAG = re.compile(r"(?:</(\w*)[^<>\n]*>?|/(\w+)>)\s*\Z")  # also one that lacks a bracket
_MOST_CALLS_AHEAD = 8  # Without a bound, a model that repeats a call without end would take quadratic time.


@dataclass(frozen=True)
class ValueContext:
    """What the call so far says about the value that is being read."""

    has_line_ends: bool  # The model wrote the layout's line end after the key.
    has_crlf: bool  # It wrote that as CRLF, and so will end the value with one.
    has_all_keys: bool  # With this one, every parameter of the tool has been given.
    missing_keys: frozenset[str]  # the required parameters that have certainly not been given


class TagSyntax:
    def __init__(self, layout: Layout, tags: Tags) -> None:
        self.tags = tags
        self.closer = tags.after_value.strip()  # </parameter>
        self.openers = tuple(layout.before_name.split())  # <tool_call> and <function=
        self.endings = tuple(layout.after_arguments.split())  # </function> and </tool_call>
        element = f"<{self.closer[2:-1]}"
        starts = (self.closer, element, tags.before_key, *self.openers, *self.endings)
        self.tag_starts = (*(f"\n{start}" for start in starts), *starts)

        before_key, closer, ending = _spaced(tags.before_key), _spaced(self.closer), _spaced(layout.after_arguments)
        any_ending, any_opener = _any_of(self.endings), _any_of(self.openers)
        outer_tags = "".join(rf"(?:{_spaced(opener)}\s*)?" for opener in self.openers[:-1])
        name = rf"{_spaced(self.openers[-1])}\s*+[\w.:/-]{{1,256}}{_spaced(layout.after_name)}"
        head = rf"{outer_tags}{name}\s*(?={before_key}|{any_ending})"
        self._tags = re.compile(
            rf"(?P<whole_call>{head}(?:(?:(?!{head}).)*?{closer}\s*)??{ending})"
            rf"|(?P<head>{head})|(?P<closer>{closer})"
            rf"|{before_key}(?P<key>{_NAME}){_spaced(tags.after_key)}|(?P<element>{element}[\s>])|(?P<ending>{ending})",
            re.DOTALL,
        )
        self._next_key = re.compile(rf"\s*{before_key}")
        self._full_ending = re.compile(rf"\s*{ending[:-1]}(?:>|\Z)")
        self._part_of_ending = re.compile(rf"\s*(?:{any_ending}|{any_opener}|\Z)")
        self._next_call_or_end = re.compile(rf"\s*(?:{head}|\Z)")

        names = _any_of(tuple(re.findall(r"</(\w+)>", tags.after_key + tags.after_value + layout.after_arguments)))
        fragment = rf"(?:[</](?:{names})\b|\b(?:{names})(?=[>=]))"
        self.fragment = re.compile(fragment, re.IGNORECASE)  # a piece of one of the format's tags
        self._beside_fragment = (
            re.compile(rf"{fragment}(?=[^\w\n]{{1,4}}(?:name=\W?)?({_KEY}))", re.IGNORECASE),
            re.compile(rf"(?<![\w.-])({_KEY})[^\w\n]{{0,3}}{fragment}", re.IGNORECASE),
        )

    def find_value_end(self, text: str, context: ValueContext, cut_short: bool) -> tuple[int, int]:
        """`text` runs from the value's start to the answer's end. Returns where the value and its closer end."""
        closer_has_own_line = self.tags.after_value.startswith("\n")
        uses_lines = closer_has_own_line and context.has_line_ends
        elements: list[bool] = []  # The value's own open elements of the closer's name: whether each began a line.
        has_stray_closer = False
        for tag in self._tags.finditer(text):
            start, end = tag.span()
            starts_line = start == 0 or text[start - 1] == "\n"
            match tag.lastgroup:
                case "whole_call":
                    pass  # The value quotes a call.
                case "element":
                    if start == 0 and self.tags.after_key.endswith(tag[0]):  # The opening tag may be doubled.
                        break
                    elements.append(starts_line and uses_lines)
                case "closer":
                    is_in_place = starts_line or not uses_lines
                    if self._may_end_value(text, end, is_in_place, bool(elements), cut_short):
                        if self._next_key.match(text, end) or not self.has_stray_end(text[end:]):
                            return start - (closer_has_own_line and starts_line and start > 0), end
                        if is_in_place or self._full_ending.match(text, end):
                            break
                    if is_in_place and elements[-1:] != [True] and self._may_precede_slip(text, end, context):
                        break
                    has_stray_closer |= not elements
                    del elements[-1:]
                case "key":
                    if uses_lines and not starts_line:
                        if text.startswith("\n", end):  # This line end may be the layout's or the next value's.
                            break
                        continue  # The value mentions the tag within a line.
                    if has_stray_closer or tag["key"].strip() not in context.missing_keys:
                        break
                    return self._length_without_closer(text[:start], uses_lines), start
                case "ending":
                    if cut_short or not self._next_call_or_end.match(text, end):
                        continue
                    if has_stray_closer or self._has_later_tag(text, end):
                        break
                    return self._length_without_closer(text[:start], uses_lines), start
                case "head":
                    break
        raise MalformedError

    def has_stray_end(self, text: str) -> bool:
        """Whether a value ends in the text after a call. The call's apparent end then lies inside that value."""
        calls = 0
        for tag in self._tags.finditer(text):
            calls += tag.lastgroup == "whole_call"
            if tag.lastgroup == "head" or calls > _MOST_CALLS_AHEAD:
                break
            if tag.lastgroup == "closer" and self._may_end_value(text, tag.end(), True, False, cut_short=False):
                return True
        return False

    def may_hide_argument(self, value: str, absent: Collection[str], missing: Collection[str]) -> bool:
        """Whether a value may have run on into another argument, whose tags were damaged.

        `absent` are the tool's parameters that the whole call lacks, and `missing` the required ones among them.
        """
        value = self._tags.sub(lambda tag: "" if tag.lastgroup == "whole_call" else tag[0], value)
        if missing and (self.fragment.search(value) or any(f"<{key}>" in value for key in missing)):
            return True
        return any(key in absent for pattern in self._beside_fragment for key in pattern.findall(value))

    def _may_end_value(self, text: str, end: int, is_in_place: bool, in_element: bool, cut_short: bool) -> bool:
        """Whether what follows a closer continues the call. Inside the value's own element, it must do so exactly."""
        if self._next_key.match(text, end) or self._full_ending.match(text, end):
            return is_in_place or not in_element
        return not in_element and not cut_short and bool(self._part_of_ending.match(text, end))

    def _may_precede_slip(self, text: str, end: int, context: ValueContext) -> bool:
        """Whether a closer that does not continue the call may be real, and be doubled or followed by a lost key."""
        if text[end:].lstrip().startswith(self.closer):
            return True
        return not context.has_all_keys and (text.startswith("\n", end) or not context.has_line_ends)

    def _has_later_tag(self, text: str, start: int) -> bool:
        return any(tag.lastgroup in ("closer", "ending") for tag in self._tags.finditer(text, start))

    def _length_without_closer(self, text: str, uses_lines: bool) -> int:
        """The length of a value whose closer was dropped, if it is certain."""
        value = text.removesuffix("\n") if uses_lines else text
        if value.endswith(("\n", "\n\r")):  # This line end may be the value's or the layout's.
            raise MalformedError
        if self.fragment.search(value):  # It may be the closer, or the next key, misspelt.
            raise MalformedError
        tag = _LAST_CLOSING_TAG.search(value[-100:])
        if tag and not re.search(rf"<{tag[1] or tag[2] or '>'}[\s>]", value):  # It may be meant as the closer.
            raise MalformedError
        return len(value)


@functools.cache
def tag_syntax(layout: Layout) -> TagSyntax:
    assert layout.tags
    return TagSyntax(layout, layout.tags)


def _spaced(text: str) -> str:
    """A pattern for tags with any whitespace between them."""
    return r"\s*".join(map(re.escape, text.split()))


def _any_of(tags: tuple[str, ...]) -> str:
    return "|".join(map(re.escape, tags))
