"""Keeps words out of an answer, whichever tokens the model would spell them with.

A word counts where no ASCII letter or digit joins it to a longer one, so "cat" rules out neither "bobcat" nor the token
" category". A token that ends with the word is always ruled out, since anything may follow it.
"""

import bisect
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ktray.chat.vocabulary import Vocabulary

_SEPARATOR = b"\xff"  # UTF-8 never has this byte, so no word is found across two tokens


class TokenIndex:
    """Finds tokens by their text, without a loop over the vocabulary."""

    def __init__(self, vocabulary: Vocabulary, pieces: Sequence[bytes]) -> None:
        self.pieces, self._vocabulary = pieces, vocabulary
        self._in_order = np.array(sorted(range(len(pieces)), key=pieces.__getitem__), np.int32)
        self._joined = _SEPARATOR + _SEPARATOR.join(pieces)
        self._ends = np.cumsum([len(piece) + 1 for piece in pieces])

    def holding(self, word: bytes) -> list[int]:
        """The tokens that have the word in them whatever comes before, and the control token of this name."""
        literal = re.escape(word)
        # With the literal first, the search skips from one occurrence to the next.
        pattern = literal + (b"(?<![A-Za-z0-9%s]%s)" % (_SEPARATOR, literal) if word[:1].isalnum() else b"")
        pattern += b"(?![A-Za-z0-9])" if word[-1:].isalnum() else b""
        starts = [match.start() for match in re.finditer(pattern, self._joined)]
        named = self._vocabulary.tokenizer.token_to_id(word.decode())
        is_control = named in self._vocabulary.control_tokens and named < len(self.pieces)
        return self._ends.searchsorted(starts, side="right").tolist() + [named] * is_control

    def completing(self, rest: bytes) -> Iterator[int]:
        """The tokens that begin with the rest of a word, and do not make a longer word of it."""
        first = bisect.bisect_left(self._in_order, rest, key=self.pieces.__getitem__)
        for token in itertools.takewhile(lambda token: self.pieces[token].startswith(rest), self._in_order[first:]):
            if not (rest[-1:].isalnum() and self.pieces[token][len(rest) : len(rest) + 1].isalnum()):
                yield int(token)


class WordList:
    """What requests with the same bad words share."""

    def __init__(self, index: TokenIndex, words: Collection[str]) -> None:
        self._index, self._words = index, sorted({word.encode() for word in words})
        self.pieces, self.longest = index.pieces, max(map(len, self._words))
        self.always_banned = np.array([token for word in self._words for token in index.holding(word)], np.int64)
        self._banned_after: dict[bytes, list[int]] = {}

    def banned_after(self, start: bytes) -> list[int]:
        """The tokens that would complete a word of which the answer ends with this `start`."""
        if start not in self._banned_after:
            first = bisect.bisect_right(self._words, start)
            words = [*itertools.takewhile(lambda word: word.startswith(start), self._words[first:])]
            if not words:
                return []
            self._banned_after[start] = [each for word in words for each in self._index.completing(word[len(start) :])]
        return self._banned_after[start]


class BadWords:
    """Follows one answer."""

    def __init__(self, words: WordList) -> None:
        self._words, self._tail = words, b""

    def accept(self, token: int) -> None:
        self._tail = (self._tail + self._words.pieces[token])[-self._words.longest :]

    def ban(self, banned: np.ndarray) -> None:
        """Sets the flags of the tokens that cannot come next."""
        banned[self._words.always_banned] = True
        for at in range(len(self._tail) + 1):
            is_within_word = at > 0 and self._tail[at - 1 : at + 1].isalnum()
            if not is_within_word and (tokens := self._words.banned_after(self._tail[at:])):
                banned[tokens] = True
