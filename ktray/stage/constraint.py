"""Which tokens a request may sample next: any while it reasons, up to its budget, and then those of its grammar."""

import functools
from collections.abc import Collection

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from ktray.chat.grammar_tokenizer import grammar_tokenizer
from ktray.chat.lark import plain_cause
from ktray.chat.vocabulary import Vocabulary
from ktray.errors import RequestError
from ktray.messages.generation import Steering
from ktray.stage.bad_words import TokenIndex, WordList

_REMEMBERED = 4  # compiled grammars and word lists, which a request's other choices and an agent's next turn reuse
_CLOSING_TAG = b"</think>"
_TAG_STARTS = [_CLOSING_TAG[:length] for length in reversed(range(len(_CLOSING_TAG)))]  # the last is empty


class Lexicon:
    """What all constraints need to know of the model's tokens."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: Collection[int], size: int) -> None:
        """`size` is the model's, which is often padded beyond the tokenizer's."""
        self.size, self.tokenizer = size, grammar_tokenizer(vocabulary, end_tokens)
        self.pieces = pieces = [*vocabulary.pieces[:size], *[b""] * (size - len(vocabulary.pieces))]
        self.end_tokens = [token for token in end_tokens if token < size]
        closing = (
            [pieces.index(_CLOSING_TAG)] if _CLOSING_TAG in pieces else self.tokenizer.tokenize_bytes(_CLOSING_TAG)
        )
        is_spelt = b"".join(pieces[token] for token in closing if token < size) == _CLOSING_TAG
        self.closing = closing if is_spelt else []
        # By how much of the tag is there: the tokens that would complete it and go on, unseen by the grammar.
        candidates = [token for token, piece in enumerate(pieces) if _CLOSING_TAG[-1] in piece[:-1]]
        self.overrunning = {
            start: [token for token in candidates if _CLOSING_TAG in start + pieces[token][:-1]]
            for start in _TAG_STARTS
        }
        index = TokenIndex(vocabulary, pieces)
        self.compiled = functools.lru_cache(_REMEMBERED)(self._compile)
        self.word_list = functools.lru_cache(_REMEMBERED)(functools.partial(WordList, index))

    def _compile(self, grammar: str) -> LLMatcher:
        """This may take a second, without the GIL. The result is shared, so each request advances a copy of it."""
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first mask is the slowest, since it builds much of the lexer
        return matcher


class Constraint:
    """Its methods raise `RequestError` if the request cannot go on."""

    def __init__(self, lexicon: Lexicon, steering: Steering, stop_tokens: Collection[int]) -> None:
        self._lexicon, self._budget = lexicon, steering.reasoning_budget
        self._stop_tokens = [token for token in stop_tokens if 0 <= token < lexicon.size]
        self._is_reasoning, self._reasoned, self._tag_start = steering.in_reasoning, 0, b""
        self._matcher: LLMatcher | None = None
        if steering.grammar is not None:
            self._matcher = lexicon.compiled(steering.grammar).deep_copy()
            self._banned_by(self._matcher)  # so that a grammar that cannot begin is refused before any step

    def forced_token(self) -> int | None:
        """The next token of `</think>`, once the budget for reasoning is spent."""
        if not self._is_reasoning or self._budget is None or self._reasoned < self._budget:
            return None
        return self._lexicon.closing[(self._reasoned - self._budget) % len(self._lexicon.closing)]

    def banned(self) -> np.ndarray | None:
        """A flag for each token, unless there is no grammar."""
        lexicon = self._lexicon
        if self._matcher is None:
            return None
        if not self._is_reasoning:
            return self._banned_by(self._matcher)
        banned = np.zeros(lexicon.size, bool)
        banned[[*lexicon.end_tokens, *self._stop_tokens, *lexicon.overrunning[self._tag_start]]] = True
        return banned

    def accept(self, token: int) -> None:
        """Any but a stop token."""
        if self._is_reasoning:
            text = self._tag_start + self._lexicon.pieces[token]
            self._is_reasoning, self._reasoned = _CLOSING_TAG not in text, self._reasoned + 1
            self._tag_start = next(filter(text.endswith, _TAG_STARTS))
        elif self._matcher is not None and not self._matcher.consume_token(token):
            raise _failure(self._matcher.get_error())

    def _banned_by(self, matcher: LLMatcher) -> np.ndarray:
        """The request's stop tokens stand in for the tokenizer's, so that a finished grammar always ends it."""
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise _failure(matcher.get_error())
        banned = np.unpackbits(bits, count=self._lexicon.size, bitorder="little") == 0
        banned[self._lexicon.end_tokens] = True
        banned[self._stop_tokens] &= not matcher.is_accepting()  # one that is text may also come as that text
        if banned.all():
            raise _failure("no token of this model can continue the answer")
        return banned


def _failure(cause: str) -> RequestError:
    return RequestError(f"the grammar or schema cannot be enforced, so simplify it: {plain_cause(cause)}")
