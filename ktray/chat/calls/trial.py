"""Reads calls on trial, without passing them on, to tell real ones from drafts and examples."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.calls.call_writer import CallWriter
from ktray.chat.conversation import Tool
from ktray.chat.reader import MalformedError, Reader, Reading
from ktray.chat.thinking import CLOSE

_FENCES = re.compile(r"[\s`~]*")
_LANGUAGE = re.compile(r"\w*")


@dataclass(frozen=True)
class Verdict:
    is_real: bool
    end: int  # the reader's position after the last whole call
    is_damaged: bool = False  # A call began after that, and could not be finished.


def try_in_reasoning(call_format: CallFormat, reader: Reader, tools: Sequence[Tool]) -> Reading[Verdict]:
    """A model that means its calls ends the answer after them. One that goes on writing has only drafted them.

    The reader is left where it was. A `</think>` between the tags of a real call is taken out of its text.
    """
    start = reader.position
    verdict = first = yield from read_calls(call_format, reader, tools)
    has_ended_inside = not verdict.is_real and bool((yield from reader.accept(CLOSE)))
    if has_ended_inside:
        tag = reader.position - len(CLOSE)
        reader.rewind(tag)
        reader.replace_next(len(CLOSE), "")
        reader.rewind(start)
        verdict = yield from read_calls(call_format, reader, tools)
    # A `</think>` in a value is text only if the real one is elsewhere.
    has_tag_in_value = CLOSE in reader.since(start)
    is_real = verdict.is_real and (has_ended_inside or bool((yield from reader.accept(CLOSE))) or not has_tag_in_value)
    is_real = is_real and (yield from reader.at_end()) and not reader.cut_short
    if has_ended_inside and not is_real:
        reader.rewind(tag)
        reader.replace_next(0, CLOSE)
    reader.rewind(start)
    return Verdict(is_real, first.end, first.is_damaged)


def read_calls(
    call_format: CallFormat, reader: Reader, tools: Sequence[Tool], fenced: bool = False
) -> Reading[Verdict]:
    """Stops at the first text that is no call. The verdict is only on whether all calls were whole.

    With `fenced`, fences may stand between and after the calls.
    """
    calls, end = CallWriter(reader, None, tools), reader.position
    try:
        while (yield from reader.sees_after_space(*call_format.openers)):
            yield from call_format.read(call_format, reader, calls)
            end = reader.position
            if fenced and (yield from reader.word(_FENCES)).endswith(("```", "~~~")):
                yield from reader.word(_LANGUAGE)
    except MalformedError:
        return Verdict(False, end, calls.is_unfinished)
    return Verdict(True, end)
