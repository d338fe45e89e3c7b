"""Reads Kimi's `tiktoken.model`, without the Python code that comes with it."""

import base64
from pathlib import Path
from typing import Any

from ktray.chat.byte_level import SPLITTINGS, describe, spell
from ktray.chat.files import read_text
from ktray.chat.merges import merges_by_rank
from ktray.chat.tokenizer import AddedToken, Description, describe_added_tokens
from ktray.errors import ModelError

_MOST_ADDED = 1 << 16  # Kimi reserves 256 ids


def read_tiktoken(path: Path, config: dict[str, Any]) -> Description:
    """`config` is tokenizer_config.json, which has the tokens that follow the ranked ones."""
    if (kind := config.get("tokenizer_class")) != "TikTokenTokenizer":  # only the code says how text is split
        raise ModelError(
            f"{path} belongs to the tokenizer class {kind!r}, and ktray knows only Kimi's; "
            "give --tokenizer a tokenizer.json or a GGUF file"
        )
    ranked = _ranked_tokens(path)
    added = _added_tokens(path, config, len(ranked))
    rest = range(len(ranked), max(added, default=0) + 1)
    added = {index: added.get(index, AddedToken(f"<|reserved_token_{index}|>", special=True)) for index in rest}
    tokens = ranked + [token.content for token in added.values()]
    merges = merges_by_rank({token: rank for rank, token in enumerate(ranked)})
    return describe(tokens, merges, SPLITTINGS["kimi-k2"]) | {"added_tokens": describe_added_tokens(added)}


def _ranked_tokens(path: Path) -> list[str]:
    tokens: list[str] = []
    for line in filter(None, read_text(path).splitlines()):
        try:
            token, rank = line.split()
            if int(rank) != len(tokens):
                raise ValueError
            tokens.append(spell(base64.b64decode(token, validate=True)))
        except ValueError:
            raise ModelError(f"{path} is damaged: {line[:60]!r} is not a token with rank {len(tokens)}") from None
    if len(tokens) < 256:
        raise ModelError(f"{path} is truncated: it has {len(tokens)} tokens, fewer than there are bytes")
    return tokens


def _added_tokens(path: Path, config: dict[str, Any], first: int) -> dict[int, AddedToken]:
    added, entries = {}, config.get("added_tokens_decoder")
    for index, entry in entries.items() if isinstance(entries, dict) else ():
        match entry:
            case {"content": str(text)} if index.isdecimal() and 0 <= int(index) - first < _MOST_ADDED:
                added[int(index)] = AddedToken(text, special=bool(entry.get("special")))
            case _:
                raise ModelError(
                    f"{path.with_name('tokenizer_config.json')}: added token {index} needs a content, and an id "
                    f"that follows the {first:,} of {path.name}"
                )
    return added
