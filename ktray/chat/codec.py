"""A model's way from text to tokens and back."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from ktray.chat.errors import TextError
from ktray.chat.from_folder import read_folder_vocabulary
from ktray.chat.from_gguf import read_gguf_vocabulary
from ktray.chat.template import ChatTemplate, Message
from ktray.chat.text_stream import TextStream
from ktray.chat.vocabulary import Vocabulary


class Codec:
    """Safe to share between threads. Its methods raise `TextError` for what this model cannot do."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.end_tokens = vocabulary.end_tokens
        self._vocabulary = vocabulary
        source = vocabulary.chat_template
        self._template = ChatTemplate(source, vocabulary.named_tokens) if source else None

    def encode(self, text: str) -> list[int]:
        """A whole prompt. If the model wants a BOS, one is put first unless the text begins with it."""
        # Unlike `encode`, the batch methods release the GIL.
        (encoding,) = self._tokenizer("text prompts").encode_batch_fast([text], add_special_tokens=False)
        tokens, bos = encoding.ids, self._vocabulary.bos
        return tokens if bos is None or tokens[:1] == [bos] else [bos, *tokens]

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        self._tokenizer("chat messages")
        if self._template is None:
            raise TextError("this model has no chat template; send a prompt to /v1/completions instead")
        return self.encode(self._template.render(messages))

    def text_stream(self, stops: Sequence[str] = ()) -> TextStream:
        """A decoder for one answer."""
        if any(stops):
            self._tokenizer("stop strings")
        return TextStream(self._piece, stops)

    def _piece(self, token: int) -> bytes:
        if self._vocabulary.tokenizer is None:
            return b"%d " % token
        pieces = self._vocabulary.pieces
        return pieces[token] if token < len(pieces) else b""  # embeddings are often padded beyond the tokenizer

    def _tokenizer(self, purpose: str) -> Tokenizer:
        if self._vocabulary.tokenizer is None:
            raise TextError(
                f"{purpose} need a tokenizer, and this model has none; it takes token ids, at /v1/completions"
            )
        return self._vocabulary.tokenizer


def load_codec(path: Path) -> Codec:
    """`path` is a safetensors folder or a GGUF file."""
    return Codec(read_folder_vocabulary(path) if path.is_dir() else read_gguf_vocabulary(path))
