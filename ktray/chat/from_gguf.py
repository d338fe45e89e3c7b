"""Reads the tokenizer in a GGUF header."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gguf import TokenType

from ktray.chat import byte_level, sentencepiece
from ktray.chat.byte_level import SPLITTINGS
from ktray.chat.merges import merges_by_rank
from ktray.chat.sampling_defaults import gguf_sampling
from ktray.chat.tokenizer import AddedToken, Description, Tokenizer, describe_added_tokens
from ktray.chat.vocabulary import Conventions, Vocabulary, added_piece
from ktray.errors import ModelError
from ktray.weights.gguf_file import read_gguf_metadata

_PREFIX = "tokenizer.ggml."
# GGUF's name for a token's role, and the name by which a chat template knows it.
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_SENTENCEPIECE_DEFAULTS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True}
_WAY_OUT = "give --tokenizer the original model's hub id, folder or tokenizer.json"


class GgufTokenizer:
    def __init__(self, path: Path) -> None:
        self._path, self._metadata = path, read_gguf_metadata(path)
        self._model = self._get("model", str)
        self._tokens = self._strings("tokens")

    def conventions(self) -> Conventions:
        """Readable even where the tokenizer is of an unknown kind."""
        ids = {role: self._get(f"{role}_token_id", int) for role in (*_ROLES, "eot", "eom")}
        known = {role: index for role, index in ids.items() if index is not None and index >= 0}
        texts = {role: self._tokens[index] for role, index in known.items() if index < len(self._tokens)}
        splitting = SPLITTINGS.get(self._get("pre", str))
        template = self._metadata.get("tokenizer.chat_template")
        size = self._metadata.get(f"{self._metadata.get('general.architecture')}.vocab_size")
        return Conventions(
            frozenset(known[role] for role in ("eos", "eot", "eom") if role in known),
            {name: texts[role] for role, name in _ROLES.items() if role in texts},
            add_bos=self._get("add_bos_token", bool, splitting.add_bos if splitting else None),
            chat_template=template if isinstance(template, str) else None,
            model_size=size if isinstance(size, int) else len(self._tokens) or None,
            sampling=gguf_sampling(self._metadata),
        )

    def vocabulary(self) -> Vocabulary | None:
        if self._model in (None, "none", "no_vocab"):
            return None
        if self._model not in ("gpt2", "llama"):
            raise ModelError(
                f"{self._path} has a {self._model!r} tokenizer, and ktray reads 'gpt2' (byte-level BPE) and 'llama' "
                f"(SentencePiece); {_WAY_OUT}"
            )
        if not self._tokens:
            raise ModelError(f"{self._path} names a tokenizer but has no {_PREFIX}tokens; {_WAY_OUT}")
        kinds = self._per_token("token_type", "token types", np.full(len(self._tokens), TokenType.NORMAL))
        ordinary = {token: index for index, token in enumerate(self._tokens) if kinds[index] == TokenType.NORMAL}
        if self._model == "gpt2":
            return self._finish(self._byte_level(ordinary), kinds, byte_level.spelt_bytes, leading_space=False)
        scores, space = self._per_token("scores", "scores", np.empty(0)), self._get("add_space_prefix", bool, True)
        description = sentencepiece.describe(self._tokens, {t: scores[i] for t, i in ordinary.items()}, space)
        return self._finish(description, kinds, sentencepiece.spelt_bytes, space)

    def _byte_level(self, ordinary: dict[str, int]) -> Description:
        name = self._get("pre", str, "default")
        if name not in SPLITTINGS:
            raise ModelError(
                f"{self._path} needs the pre-tokenizer {name!r}, and ktray has {', '.join(sorted(SPLITTINGS))}; "
                + _WAY_OUT
            )
        merges = [merge.partition(" ")[::2] for merge in self._strings("merges")]
        if not merges and name == "kimi-k2":  # its ids are tiktoken's ranks, so a file may leave them out
            merges = merges_by_rank(ordinary)
        known = set(self._tokens)
        for left, right in merges:
            if not (left in known and right in known and left + right in known):
                raise ModelError(
                    f"{self._path} has a damaged tokenizer: it merges {left!r} and {right!r}, but lacks one of them "
                    f"or the result; {_WAY_OUT}"
                )
        return byte_level.describe(self._tokens, merges, SPLITTINGS[name])

    def _finish(
        self, description: Description, kinds: list[int], spelt_bytes: Callable[[str], bytes], leading_space: bool
    ) -> Vocabulary:
        added, pieces = {}, []
        for index, (token, kind) in enumerate(zip(self._tokens, kinds, strict=True)):
            if kind in (TokenType.NORMAL, TokenType.BYTE):
                pieces.append(spelt_bytes(token))
            elif kind in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN):
                added[index] = AddedToken(token, special=kind != TokenType.USER_DEFINED)
                pieces.append(added_piece(token, added[index].special))
            else:
                pieces.append(b"")
        while pieces and kinds[len(pieces) - 1] == TokenType.UNUSED:  # padding, up to this file's embedding
            pieces.pop()
        tokenizer = Tokenizer(description | {"added_tokens": describe_added_tokens(added)})
        control = frozenset(index for index, token in added.items() if token.special)
        return Vocabulary(tokenizer, pieces, leading_space, control)

    def _get(self, key: str, kind: type, default: Any = None) -> Any:
        value = self._metadata.get(_PREFIX + key)
        if value is None:
            return (
                _SENTENCEPIECE_DEFAULTS[key] if key in _SENTENCEPIECE_DEFAULTS and self._model == "llama" else default
            )
        if not isinstance(value, kind):
            raise ModelError(f"{self._path} is damaged: {_PREFIX}{key} is of type {type(value).__name__}")
        return value

    def _strings(self, key: str) -> list[str]:
        values = self._get(key, list, [])
        if values and not isinstance(values[0], str):
            raise ModelError(f"{self._path} is damaged: {_PREFIX}{key} does not hold strings")
        return values

    def _per_token(self, key: str, what: str, default: np.ndarray) -> list[Any]:
        values = self._get(key, np.ndarray, default)
        if len(values) != len(self._tokens):
            raise ModelError(f"{self._path} has {len(self._tokens):,} tokens but {len(values):,} {what}; {_WAY_OUT}")
        return values.tolist()
