"""A model's way from text to tokens and back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ktray.chat.answer_parser import AnswerParser
from ktray.chat.answer_stream import AnswerStream
from ktray.chat.conversation import Chat
from ktray.chat.errors import PromptTooLongError, TextError
from ktray.chat.formats import MARKERS, detect_format
from ktray.chat.from_folder import read_folder, read_folder_conventions, read_tokenizer_json
from ktray.chat.from_gguf import GgufTokenizer
from ktray.chat.grammars import Grammars
from ktray.chat.length_limit import refuse_far_too_long
from ktray.chat.overrides import locate_tokenizer, read_chat_template
from ktray.chat.prompt import ChatPrompt, offered_tools
from ktray.chat.renderer import Renderer
from ktray.chat.text_stream import TextStream, TokenStopFilter, whole_characters
from ktray.chat.vocabulary import Conventions, Vocabulary
from ktray.errors import ModelError
from ktray.settings import Settings

# A GGUF has room for three end tokens and often names one, so the others are known by spelling.
_END_SPELLINGS = {
    *("<|endoftext|>", "<|im_end|>", "</s>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
    *("<|user|>", "<|observation|>"),  # GLM ends its turn by starting the next
    *("[EOS]", "[EOT]"),  # Kimi
    "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek
}


class Codec:
    """Safe to share between threads. Its methods raise `TextError` for what this model cannot do.

    Without a vocabulary, the model is served for token ids alone.
    """

    def __init__(self, conventions: Conventions, vocabulary: Vocabulary | None, force_think: bool = False) -> None:
        self.end_tokens, self.named_tokens = conventions.end_tokens, conventions.named_tokens
        self.vocabulary, self.sampling_defaults = vocabulary, conventions.sampling
        self.template_source = conventions.chat_template if vocabulary else None
        self.can_reason = False
        self._bos: int | None = None
        self._bos_text = conventions.named_tokens.get("bos_token")
        self._renderer: Renderer | None = None
        self._markers: dict[int, str] = {}  # the control tokens that tool calls are written with
        self._hidden: dict[int, str] = {}  # the control tokens that add no text to an answer
        if vocabulary is None:
            return
        tokenizer, named = vocabulary.tokenizer, conventions.named_tokens
        ids = {name: index for name, token in named.items() if (index := tokenizer.token_to_id(token)) is not None}
        added = tokenizer.added_tokens
        self.end_tokens |= {index for index, token in added.items() if token.content in _END_SPELLINGS}
        if "eos_token" in ids:
            self.end_tokens |= {ids["eos_token"]}
        if conventions.add_bos:
            self._bos = ids.get("bos_token")
        control = vocabulary.control_tokens & added.keys()
        self._markers = {index: added[index].content for index in control if added[index].content in MARKERS}
        self._hidden = {index: added[index].content for index in control if not self.piece(index)}
        self._grammars = Grammars(vocabulary, self.end_tokens)
        if conventions.chat_template:
            self._renderer = Renderer(conventions.chat_template, named, tokenizer, force_think)
            self.can_reason = self._renderer.thinking.possible

    def encode(self, text: str, add_bos: bool = True, limit: int | None = None) -> list[int]:
        """A raw prompt, which may spell control tokens. If the model wants a BOS, it gets exactly one.

        More than `limit` tokens raise `PromptTooLongError`, with work and memory that are bounded by the limit.
        """
        return self._encode(whole_characters(text), self._needed("text prompts").tokenizer.encode, add_bos, limit)

    def _encode(self, text: str, tokenise: Callable[[str], list[int]], add_bos: bool, limit: int | None) -> list[int]:
        if limit is not None:
            refuse_far_too_long(text, tokenise, limit)
        tokens = tokenise(text)
        if add_bos and self._bos is not None and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        if limit is not None and len(tokens) > limit:
            raise PromptTooLongError(len(tokens), limit, exact=True)
        return tokens

    def piece(self, token: int) -> bytes:
        """What a token adds to an answer, outside a tool call."""
        if self.vocabulary is None:
            return b"%d " % token
        pieces = self.vocabulary.pieces  # embeddings are often padded beyond them
        return pieces[token] if token < len(pieces) and token not in self._markers else b""

    def spelling(self, token: int) -> bytes:
        """Its piece, or the name of a control token."""
        if self.vocabulary and token in self.vocabulary.control_tokens:
            return (self.vocabulary.tokenizer.id_to_token(token) or "").encode()
        return self.piece(token)

    def prepare_chat(self, chat: Chat, limit: int | None = None) -> ChatPrompt:
        """Control tokens come only from the template. `limit` is as for `encode`."""
        self._needed("chat messages")
        if self._renderer is None:
            raise TextError(
                "this model has no chat template; start the server with --chat-template, or send a prompt to "
                "/v1/completions"
            )
        grammar = self._grammars.for_chat(chat, self._renderer.call_format)
        text, start = self._renderer.render(chat, steered=grammar is not None or chat.thinking_budget is not None)
        reserved = self._renderer.reserved
        if self._bos_text and text.lstrip().startswith(reserved.mark(self._bos_text)):
            text = text.lstrip()  # a blank line at the top of a template would hide its BOS, and bring a second
        tokens, tools = self._encode(text, reserved.encode, True, limit), offered_tools(chat)
        continued = chat.messages[-1].content if start == "content" else ""
        return ChatPrompt(tokens, grammar, start, tools, chat.parallel_calls, chat.schema is not None, continued)

    def json_grammar(self, schema: Mapping[str, Any]) -> str:
        self._needed("response formats")
        return self._grammars.for_json(schema)

    def stop_filter(self, stops: Sequence[str]) -> TokenStopFilter:
        if any(stops):
            self._needed("stop strings")
        return TokenStopFilter(stops, self._hidden)

    def text_stream(self, stops: Sequence[str] = (), prompt: Sequence[int] = ()) -> TextStream:
        """A decoder for one text that continues `prompt`, or that starts afresh after a control token."""
        starts_text = not prompt or not self.piece(prompt[-1])
        drop_space = starts_text and bool(self.vocabulary and self.vocabulary.leading_space)
        return TextStream(self.piece, self.stop_filter(stops), drop_space)

    def chat_stream(self, prompt: ChatPrompt, stops: Sequence[str] = ()) -> AnswerStream:
        drop_space = self._needed("chat messages").leading_space and prompt.start != "content"
        call_format = self._renderer.call_format if self._renderer else detect_format("")
        parser = AnswerParser(prompt, call_format, tuple(self._markers.values()))
        return AnswerStream(parser, self.piece, self._markers, self.stop_filter(stops), drop_space)

    def _needed(self, purpose: str) -> Vocabulary:
        if self.vocabulary is None:
            raise TextError(
                f"{purpose} need a tokenizer, and this model has none; start the server with --tokenizer, or send "
                "token ids to /v1/completions"
            )
        return self.vocabulary


def load_codec(path: Path, settings: Settings | None = None) -> Codec:
    """`path` is a safetensors folder or a GGUF file."""
    template = read_chat_template(settings.chat_template) if settings and settings.chat_template else None
    conventions, vocabulary = _replaced(path, settings.tokenizer) if settings and settings.tokenizer else _read(path)
    if template:
        if vocabulary is None:
            raise ModelError(f"--chat-template needs a tokenizer, and {path} has none; add --tokenizer")
        conventions = replace(conventions, chat_template=template)
    return Codec(conventions, vocabulary, force_think=bool(settings and settings.force_think))


def _read(path: Path) -> tuple[Conventions, Vocabulary | None]:
    if path.is_dir():
        return read_folder(path)
    if path.suffix.lower() == ".json":
        return read_tokenizer_json(path, Conventions())
    header = GgufTokenizer(path)
    return header.conventions(), header.vocabulary()


def _replaced(path: Path, name: str) -> tuple[Conventions, Vocabulary]:
    """The model's own tokenizer is not built: that ktray cannot is a reason to replace it."""
    own = read_folder_conventions(path) if path.is_dir() else GgufTokenizer(path).conventions()
    new, vocabulary = _read(locate_tokenizer(name))
    if vocabulary is None:
        raise ModelError(f"--tokenizer {name} holds no tokenizer; give one that does, or leave the option out")
    if own.model_size and len(vocabulary.pieces) > own.model_size:
        raise ModelError(
            f"--tokenizer {name} has {len(vocabulary.pieces):,} tokens, but the vocabulary of {path} has "
            f"{own.model_size:,}; it belongs to another model"
        )
    conventions = Conventions(
        own.end_tokens | new.end_tokens,
        {**own.named_tokens, **new.named_tokens},
        own.add_bos if new.add_bos is None else new.add_bos,
        new.chat_template or own.chat_template,
        own.model_size,
        own.sampling or new.sampling,
    )
    return conventions, vocabulary
