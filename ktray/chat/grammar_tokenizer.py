"""A vocabulary as llguidance needs it, to tell which tokens a grammar allows."""

from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from ktray.chat.vocabulary import Vocabulary

_CONTROL = b"\xff"  # how llguidance marks a token that is not text; UTF-8 never has this byte
_END = _CONTROL + b"<end>"


def grammar_tokenizer(vocabulary: Vocabulary, end_tokens: Collection[int]) -> LLTokenizer:
    """Hidden tokens are never allowed, but for the end tokens, which are wherever the grammar may end.

    Its size need not be the model's. Tokens beyond it are not allowed either.
    """
    ends = sorted(end_tokens) or [len(vocabulary.pieces)]
    return LLTokenizer(TokenizerWrapper(_Speller(vocabulary, ends)), eos_token=ends)


class _Speller:
    """Text that a grammar leaves no choice about is spelt by this, so that the model sees the tokens it knows."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, ends: list[int]) -> None:
        self.eos_token_id = ends[0]
        self.tokens = [b"" if piece.startswith(_CONTROL) else piece for piece in vocabulary.pieces]
        self.tokens += [b""] * (ends[-1] + 1 - len(self.tokens))
        for token in ends:
            self.tokens[token] = _END
        self._encode = vocabulary.tokenizer.encode
        # The text continues an answer, so something else must take the space that encoding puts first.
        self._lead = "\n" if vocabulary.leading_space else ""
        self._by_piece = {piece: token for token, piece in enumerate(self.tokens) if piece}
        self._longest = max(map(len, self._by_piece))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._encode(self._lead + text.decode(errors="replace"))[len(self._encode(self._lead)) :]
        pieces = [self.tokens[token] for token in tokens]
        return tokens if all(pieces) and b"".join(pieces) == text else self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """For a text that the tokenizer changes, or finds a control token in. It ends at a byte that has no token."""
        tokens, start = [], 0
        while start < len(text):
            candidates = (text[start : start + size] for size in range(self._longest, 0, -1))
            if not (piece := next(filter(self._by_piece.__contains__, candidates), b"")):
                break
            tokens.append(self._by_piece[piece])
            start += len(piece)
        return tokens
