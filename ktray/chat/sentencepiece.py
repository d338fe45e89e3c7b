"""SentencePiece BPE with byte fallback, as Llama 2 and Mixtral have it."""

import re
from collections.abc import Mapping, Sequence

from ktray.chat.merges import merges_by_rank
from ktray.chat.tokenizer import Description

_SPACE = "\u2581"
_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def spelt_bytes(token: str) -> bytes:
    match = _BYTE.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace(_SPACE, " ").encode()


def describe(tokens: Sequence[str], scores: Mapping[str, float], leading_space: bool) -> Description:
    """`scores` holds the tokens that may merge. The leading space also follows each control token, as in llama.cpp."""
    ids = {token: index for index, token in enumerate(tokens)}
    merges = merges_by_rank({token: -score for token, score in scores.items()})
    prepend = [{"type": "Prepend", "prepend": _SPACE}] if leading_space else []
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    return {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": [*prepend, replace]},
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }
