"""SentencePiece BPE with byte fallback, as Llama 2 and Mixtral have it."""

import re
from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer, models, normalizers

from ktray.chat.merges import merges_by_rank

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def spelt_bytes(token: str) -> bytes:
    match = _BYTE.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace(_SPACE, " ").encode()


def build_tokenizer(tokens: Sequence[str], scores: Mapping[str, float], leading_space: bool) -> Tokenizer:
    """`scores` holds the tokens that may merge. The leading space also follows each control token, as in llama.cpp."""
    ids = {token: index for index, token in enumerate(tokens)}
    merges = merges_by_rank({token: -score for token, score in scores.items()})
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prepend = [normalizers.Prepend(_SPACE)] if leading_space else []
    tokenizer.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", _SPACE)])
    return tokenizer
