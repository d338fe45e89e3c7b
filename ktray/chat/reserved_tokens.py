"""Keeps a client's text from becoming the tokens that give a conversation its structure.

Before a prompt is rendered, each such token in the template's own text is *marked*: its first character is replaced by
a lone surrogate. A client's text has those removed, so it cannot hold a mark. In the rendered prompt only marked
spellings become their tokens, however the others came together. A mark changes no length, so a template can still
search, split and slice as it would without them.
"""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ktray.chat.errors import TextError
from ktray.chat.text_stream import whole_characters
from ktray.chat.tokenizer import Tokenizer

# Families leave some structure unflagged, as Qwen does <tool_call>. Other added tokens are ordinary text, such as runs
# of spaces, rare letters and SentencePiece's bytes.
_LOOKS_LIKE_TAG = re.compile(r"(?!<0x..>)[<\[\uff5c].+[>\]\uff5c]")
_TYPED_BY_USERS = {"/nothink"}  # GLM's switch, which its users are told to end a message with
_FIRST_MARK = 0xD800
_UP_TO_LAST_WORD = re.compile(r".*[^\W_](?=[\W_])", re.DOTALL)
_LEAD = "0"  # A digit merges with no punctuation after it.


class ReservedTokens:
    def __init__(self, tokenizer: Tokenizer, exempt: Collection[str] = ()) -> None:
        self._tokenizer = tokenizer
        reserved = {
            index: token.content
            for index, token in tokenizer.added_tokens.items()
            if (token.special or _LOOKS_LIKE_TAG.fullmatch(token.content))
            and len(token.content) > 1
            and token.content not in {*_TYPED_BY_USERS, *exempt}
        }
        initials = sorted({spelling[0] for spelling in reserved.values()})
        self._marks = {initial: chr(_FIRST_MARK + number) for number, initial in enumerate(initials)}
        self._spellings = re.compile(_any_of(reserved.values()))
        # A character that the vocabulary lacks becomes <unk>, which no spelling accounts for.
        self._ids = reserved.keys() - set(tokenizer.encode("\U0010fffd"))
        self._lead = tokenizer.encode(_LEAD)

    def mark(self, text: str, only: Collection[str] | None = None) -> str:
        """Makes the spellings in a trusted text stand for their tokens."""
        return self._spellings.sub(
            lambda match: self.mark_start(match[0]) if only is None or match[0] in only else match[0], text
        )

    def mark_start(self, beginning: str) -> str:
        """Marks a token, or a beginning of one that the template completes."""
        return self._marks[beginning[0]] + beginning[1:]

    def unmark(self, text: str) -> str:
        for initial, mark in self._marks.items():
            text = text.replace(mark, initial)
        return text

    def unmarked_in(self, text: str) -> set[str]:
        return set(self._spellings.findall(text))

    def encode(self, marked: str) -> list[int]:
        """A prompt without unmarked spellings is tokenised in one piece, exactly as its plain text would be."""
        text = self.unmark(marked)
        cuts, position, num_marked = set(), 0, 0
        while match := self._spellings.search(text, position):
            start, end = match.span()
            if marked[start] != text[start]:
                position, num_marked = end, num_marked + 1
            else:
                position = start + 1  # Breaking one spelling may expose another within it.
                cuts.add(_cut_within(text, marked, start, end))
        first, *others = (text[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(text)]))
        tokens = self._tokenizer.encode(first)
        tokens.extend(itertools.chain.from_iterable(map(functools.cache(self._encode_continuation), others)))
        # A tokenizer that normalises text before it looks for added tokens can find one under another spelling.
        if sum(map(self._ids.__contains__, tokens)) > num_marked:
            raise TextError(
                "a message has look-alike characters that this tokenizer reads as a control token", "messages"
            )
        return tokens

    def _encode_continuation(self, text: str) -> list[int]:
        """SentencePiece puts a space before every text, so something else must go first and take it."""
        tokens, count = self._tokenizer.encode(_LEAD + text), len(self._lead)
        return tokens[count:] if tokens[:count] == self._lead else self._tokenizer.encode(text)


def without_surrogates(value: Any) -> Any:
    """A copy of a client's data in which half a surrogate pair is U+FFFD, so that it cannot pass for a mark."""
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, Mapping):
        return {without_surrogates(key): without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(without_surrogates, value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.replace(value, **without_surrogates(vars(value)))
    return value


def _cut_within(text: str, marked: str, start: int, end: int) -> int:
    """Tokenizers split between a word and punctuation anyway, so a cut there gives the tokens of ordinary text."""
    words = _UP_TO_LAST_WORD.match(text, start, end)
    holds_mark = text[start:end] != marked[start:end]
    return words.end() if words and not holds_mark else start + 1


def _any_of(spellings: Iterable[str]) -> str:
    """A pattern for the longest of them. It is a tree, since a list of a thousand would be tried at every "<"."""
    ordered = sorted(set(spellings))
    groups = itertools.groupby(filter(None, ordered), lambda spelling: spelling[0])
    branches = [re.escape(first) + _any_of(spelling[1:] for spelling in group) for first, group in groups]
    if "" in ordered:
        return f"(?:{'|'.join(branches)})?" if branches else ""
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"
