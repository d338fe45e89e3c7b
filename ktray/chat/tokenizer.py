"""Turns text into token ids, in the same way with `tokenizers` 0.23 and 1.x.

The two versions share little of their Python interface, but both read the format of `tokenizer.json`. So every
tokenizer is described in that format, and this is the only module that calls the library.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers

from ktray.chat.errors import TextError

Description = dict[str, Any]  # the content of a tokenizer.json

_IS_VERSION_0 = tokenizers.__version__.startswith("0.")
# Version 0 reports a bad description as a plain `Exception`, and version 1 as a `ValueError`.
_BAD_DESCRIPTION = Exception if _IS_VERSION_0 else ValueError


class DescriptionError(Exception):
    """The library rejects a description. The message names the library's version and its reason."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is found in a text before the rest is split and merged."""

    content: str
    special: bool


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, description: Description) -> None:
        # Settings left over from training would cut or pad prompts in silence.
        text = json.dumps(description | {"truncation": None, "padding": None})
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            self._library = loaded if _IS_VERSION_0 else loaded.compile()
        except Exception as error:
            if type(error) is not _BAD_DESCRIPTION:
                raise
            raise DescriptionError(f"tokenizers {tokenizers.__version__} says: {error}") from None
        added = self._library.get_added_tokens_decoder() if _IS_VERSION_0 else self._library.added_tokens
        self.added_tokens = {index: AddedToken(token.content, token.special) for index, token in added.items()}

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """`add_special_tokens` adds those that the description puts around a text. The GIL is released meanwhile."""
        if _IS_VERSION_0:  # only its batch methods release the GIL
            return self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        try:
            return self._library.encode(text, add_special_tokens=add_special_tokens).ids
        except ValueError as error:  # its regex engine gives up on a run of a million spaces
            raise TextError(
                f"the tokenizer cannot split this text ({error}); shorten its longest run of like characters"
            ) from None

    def token_to_id(self, token: str) -> int | None:
        return self._library.token_to_id(token)

    def id_to_token(self, index: int) -> str | None:
        return self._library.id_to_token(index)

    def ordinary_tokens(self) -> dict[str, int]:
        """The vocabulary without the tokens that were added to it."""
        return self._library.get_vocab(with_added_tokens=False)


def describe_added_tokens(tokens: Mapping[int, AddedToken]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": index, "content": token.content, "special": token.special, **flags} for index, token in tokens.items()
    ]
