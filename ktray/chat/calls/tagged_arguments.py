"""Reads arguments that stand between tags, and writes them as JSON of the types that the tool's schema gives."""

import json
import re

from ktray.chat.calls.call_format import Layout
from ktray.chat.calls.call_writer import NAME, CallWriter
from ktray.chat.calls.json_copy import PYTHON_LITERALS, SCALAR, dump, mend
from ktray.chat.calls.schemas import Schema, properties, required, type_of, types, variants
from ktray.chat.calls.value_end import TagSyntax, ValueContext, tag_syntax
from ktray.chat.reader import MalformedError, Reader, Reading, Sink
from ktray.chat.schema_limits import excess

_PADDING = re.compile(r"[ \t\r]*")


def read_tagged_arguments(layout: Layout, reader: Reader, calls: CallWriter, schema: Schema) -> Reading[None]:
    """Leaves it to the caller to close the arguments."""
    syntax, out = tag_syntax(layout), calls.arguments
    schema = {} if excess(schema) else schema
    forms = variants(schema, schema)
    listed = [properties(form) for form in forms]
    needed = set.intersection(*({*required(form)} for form in forms))
    given: dict[str, str] = {}  # the text of each value
    has_fragment = False  # An earlier value holds a piece of a tag, which may be a damaged key.
    out.open("{", "}")
    while (yield from reader.accept(syntax.tags.before_key)):
        key, has_line_ends, has_crlf = yield from _read_key(syntax, reader)
        if key in given:  # Two calls have run together.
            raise MalformedError
        lead = f"{', ' if given else ''}{dump(key)}: "
        given[key] = ""
        described = [form[key] for form in listed if key in form] or [{}]
        allowed = {name for value in described for form in variants(value, schema) for name in types(form)}
        has_all = any(listed) and all(form.keys() <= given.keys() for form in listed)
        missing = frozenset(() if has_fragment else needed - given.keys())
        context = ValueContext(has_line_ends, has_crlf, has_all, missing)
        given[key] = yield from _read_value(syntax, reader, calls, context, lead, allowed)
        has_fragment |= bool(syntax.fragment.search(given[key]))
    absent = {key for form in listed for key in form} - given.keys()
    if absent and any(syntax.may_hide_argument(text, absent, needed & absent) for text in given.values()):
        raise MalformedError
    may_be_quoted = not given and not (yield from _sees_sure_end(syntax, reader, calls))
    if may_be_quoted and syntax.has_stray_end((yield from reader.peek_rest())):
        raise MalformedError
    # A call may lack one closing tag. If it lacks more, or a required argument too, the model broke it off.
    is_closed = (yield from reader.sees_after_space(*syntax.endings)) or reader.cut_short
    if not is_closed and (len(syntax.endings) > 1 or needed - given.keys()):
        raise MalformedError


def _read_key(syntax: TagSyntax, reader: Reader) -> Reading[tuple[str, bool, bool]]:
    """Also tells whether the model writes the layout's line ends, and whether as CRLF."""
    start = reader.position
    key = (yield from reader.word(NAME)).strip()
    for tag in syntax.tags.after_key.split():
        yield from reader.expect(tag)
    if syntax.tags.after_key.endswith("\n"):
        after_tag = reader.position
        padding = yield from reader.word(_PADDING)
        if (yield from reader.sees("\n")):
            reader.take(1)
            return key, True, padding.endswith("\r")
        reader.rewind(after_tag)
    return key, "\n" in reader.since(start), False


def _read_value(
    syntax: TagSyntax, reader: Reader, calls: CallWriter, context: ValueContext, lead: str, allowed: set[str]
) -> Reading[str]:
    """Returns its text. What may yet turn out not to be a string, or to end with the layout's CR, is held back."""
    start, out = reader.position, calls.arguments
    word = "" if allowed == {"string"} else (yield from reader.word(SCALAR))
    nested = {"{": "object", "[": "array"}.get((yield from reader.peek())) in allowed and not word
    is_held = "string" not in allowed or nested or context.has_crlf or (yield from reader.sees(*syntax.tag_starts))
    reader.rewind(start)
    pieces: list[str] = []

    def keep(piece: str) -> None:
        pieces.append(piece)
        if not is_held:
            out.characters(piece)

    if not is_held:
        out.open(lead + '"', '"')
    yield from _copy_text(syntax, reader, calls, context, keep)
    text = "".join(pieces)
    if is_held:
        out.write(lead + _typed(text.removesuffix("\r") if context.has_crlf else text, allowed))
    else:
        out.close()
    return text


def _copy_text(
    syntax: TagSyntax, reader: Reader, calls: CallWriter, context: ValueContext, sink: Sink
) -> Reading[None]:
    """Streams a value up to its first tag. Unless that tag clearly ends it, only the rest of the answer can tell."""
    start = reader.position
    tag = yield from reader.until(syntax.tag_starts, sink)
    streamed = reader.position
    if tag in (syntax.closer, syntax.tags.after_value.rstrip()):
        reader.take(len(tag))
        if (yield from reader.sees_after_space(syntax.tags.before_key)):
            return
        if (yield from _sees_sure_end(syntax, reader, calls)):
            return
        reader.rewind(streamed)
    text = reader.since(start) + (yield from reader.peek_rest())
    value_end, next_start = syntax.find_value_end(text, context, reader.cut_short)
    if remainder := reader.take(start + value_end - streamed):
        sink(remainder)
    reader.take(next_start - value_end)


def _sees_sure_end(syntax: TagSyntax, reader: Reader, calls: CallWriter) -> Reading[bool]:
    """Whether all of a call's closing tags come next, and then another call."""
    start, is_sure = reader.position, True
    for ending in syntax.endings:
        is_sure = is_sure and bool((yield from reader.accept(ending)))
    is_sure = is_sure and (calls.is_trial or bool((yield from reader.accept(*syntax.openers))))
    reader.rewind(start)
    return is_sure


def _typed(text: str, allowed: set[str]) -> str:
    """As JSON. What is not of its type stays a string, for the client to complain about."""
    candidate = PYTHON_LITERALS.get(text.strip(), text.strip())
    try:
        if "string" not in allowed:
            return mend(candidate)
        # Where a string is allowed, a text with a slip may be meant as one, so nothing is mended.
        kind = type_of(json.loads(candidate, parse_constant=int))  # `int` refuses NaN and Infinity, as JSON does
    except (MalformedError, ValueError, RecursionError):
        return dump(text)
    return candidate if kind in allowed - {"string"} else dump(text)
