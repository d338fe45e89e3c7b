"""Reads the vocabulary in a GGUF header."""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken

from ktray.chat.byte_level import SPLITTINGS, Splitting, build_tokenizer, spelt_bytes
from ktray.chat.vocabulary import Vocabulary
from ktray.errors import ModelError
from ktray.weights.gguf_file import read_gguf_metadata

_PREFIX = "tokenizer.ggml."
# GGUF's name for a token's role, and the name by which a chat template knows it.
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
# A GGUF has room for one EOS where a generation config lists several, so the others are known by spelling.
_END_SPELLINGS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>"}


def read_gguf_vocabulary(path: Path) -> Vocabulary:
    metadata = read_gguf_metadata(path)
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    end_tokens = {keys[key] for key in ("eos_token_id", "eot_token_id", "eom_token_id") if key in keys}
    if keys.get("model") in (None, "none", "no_vocab"):
        return Vocabulary(frozenset(end_tokens))

    splitting = _splitting(path, keys)
    if "tokens" not in keys:
        raise ModelError(f"{path} names a tokenizer but has no {_PREFIX}tokens")
    tokens: list[str] = keys["tokens"]
    types = keys["token_type"].tolist() if "token_type" in keys else [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise ModelError(f"{path} has {len(tokens):,} tokens but {len(types):,} token types; it is damaged")
    try:
        tokenizer = build_tokenizer(tokens, keys.get("merges", []), splitting)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"{path} has a damaged tokenizer: {error}") from None

    added, pieces = [], []
    for index, (token, kind) in enumerate(zip(tokens, types, strict=True)):
        if kind == TokenType.NORMAL:
            pieces.append(spelt_bytes(token))
            continue
        pieces.append(token.encode() if kind == TokenType.USER_DEFINED else b"")
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN):
            added.append(AddedToken(token, normalized=False))
        if kind == TokenType.CONTROL and token in _END_SPELLINGS:
            end_tokens.add(index)
    tokenizer.add_tokens(added)

    ids = {name: keys.get(f"{role}_token_id", -1) for role, name in _ROLES.items()}
    named_tokens = {name: tokens[index] for name, index in ids.items() if 0 <= index < len(tokens)}
    return Vocabulary(
        frozenset(end_tokens),
        tokenizer,
        pieces,
        bos=ids["bos_token"] if keys.get("add_bos_token") and "bos_token" in named_tokens else None,
        chat_template=metadata.get("tokenizer.chat_template"),
        named_tokens=named_tokens,
    )


def _splitting(path: Path, keys: dict[str, Any]) -> Splitting:
    if keys["model"] != "gpt2":
        raise ModelError(f"{path} has a {keys['model']!r} tokenizer; ktray reads only 'gpt2' (byte-level BPE)")
    name = keys.get("pre", "default")
    if name not in SPLITTINGS:
        raise ModelError(f"{path} needs the pre-tokenizer {name!r}; ktray has {', '.join(SPLITTINGS)}")
    return SPLITTINGS[name]
