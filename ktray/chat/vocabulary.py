"""What a model's files say about text, whatever their format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ktray.chat.formats import MARKERS
from ktray.chat.thinking import THINK_TAGS
from ktray.chat.tokenizer import Tokenizer


@dataclass(frozen=True)
class Conventions:
    """What still holds of a model when its tokenizer is replaced. None is what the files do not say."""

    end_tokens: frozenset[int] = frozenset()
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # "eos_token" and the like, for the template
    add_bos: bool | None = None
    chat_template: str | None = None
    model_size: int | None = None  # the rows of the embedding
    sampling: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    pieces: Sequence[bytes]  # by id, the UTF-8 that a token adds to the text that parsers and grammars see
    leading_space: bool = False  # encoding puts a space before a text, which is no part of it
    control_tokens: frozenset[int] = frozenset()


def added_piece(token: str, control: bool) -> bytes:
    """Control tokens are hidden, but for those by which parsers and grammars know reasoning and calls."""
    return b"" if control and token not in THINK_TAGS and token not in MARKERS else token.encode()
