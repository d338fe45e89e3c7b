"""Refuses a prompt that is far too long before it is tokenised whole, which takes some 600 bytes a token."""

import string
from collections.abc import Callable

from ktray.chat.errors import PromptTooLongError

_WINDOW = 16_384  # characters
# A cut between windows adds a few tokens at most, so their sum overstates the count by far less than this factor.
_MARGIN = 1.25


def refuse_far_too_long(text: str, encode: Callable[[str], list[int]], limit: int) -> None:
    """Counts tokens a window at a time, and only until it is clear on which side of the limit's margin they fall.

    A text that passes may still be somewhat over the limit, which its exact tokens then show.
    """
    ceiling = int(limit * _MARGIN)
    bytes_left = _utf8_length(text)  # no token is shorter than a byte
    start = counted = 0
    while len(text) - start > _WINDOW and counted + bytes_left > ceiling:
        window = text[start : start + _WINDOW]
        digits = len(window) - len(window.rstrip(string.digits))
        window = window[: _WINDOW - digits % 3]  # tokenizers group a number's digits in threes
        start += len(window)
        bytes_left -= _utf8_length(window)
        counted += len(encode(window))
        if counted > ceiling:
            raise PromptTooLongError(max(int(counted / _MARGIN), limit + 1), limit, exact=False)


def _utf8_length(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
