"""What a model's files say about text, whatever their format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    end_tokens: frozenset[int]
    tokenizer: Tokenizer | None = None  # None: the model is served for token ids alone
    pieces: Sequence[bytes] = ()  # by id, the UTF-8 that a token adds to an answer; empty for control tokens
    bos: int | None = None  # set only if prompts must begin with it
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # "eos_token" and the like, for the template
