"""Reads the tokenizer files of a Hugging Face model folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ktray.chat import byte_level, sentencepiece
from ktray.chat.files import read_json, read_text
from ktray.chat.sampling_defaults import configured_sampling
from ktray.chat.tiktoken_file import read_tiktoken
from ktray.chat.tokenizer import Description, DescriptionError, Tokenizer
from ktray.chat.vocabulary import Conventions, Vocabulary, added_piece
from ktray.errors import ModelError

_UNREAD_FILES = ("tokenizer.model", "tekken.json", "vocab.json")


def read_folder_conventions(folder: Path) -> Conventions:
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    template, size = folder / "chat_template.jinja", read_json(folder / "config.json").get("vocab_size")
    return Conventions(
        _end_tokens(folder / "generation_config.json") | _end_tokens(folder / "config.json"),
        _named_tokens(config),
        add_bos=config.get("add_bos_token"),
        chat_template=read_text(template) if template.exists() else configured_template(config),
        model_size=size if isinstance(size, int) else None,
        sampling=configured_sampling(read_json(folder / "generation_config.json")),
    )


def read_folder(folder: Path) -> tuple[Conventions, Vocabulary | None]:
    conventions = read_folder_conventions(folder)
    if (path := folder / "tokenizer.json").exists():
        return read_tokenizer_json(path, conventions)
    if (path := folder / "tiktoken.model").exists():
        return conventions, _vocabulary(path, read_tiktoken(path, read_json(folder / "tokenizer_config.json")))
    if unread := next((name for name in _UNREAD_FILES if (folder / name).exists()), None):
        raise ModelError(
            f"{folder} has {unread}, which ktray does not read, and no tokenizer.json; "
            "give --tokenizer a tokenizer.json or a GGUF file"
        )
    return conventions, None


def read_tokenizer_json(path: Path, conventions: Conventions) -> tuple[Conventions, Vocabulary]:
    vocabulary = _vocabulary(path, read_json(path))
    # Older folders ask for a BOS in the config, newer ones in the tokenizer's post-processor.
    tokenizer = vocabulary.tokenizer
    bare, framed = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=True)
    if bare and framed[1:2] == bare[:1] and (bos := tokenizer.id_to_token(framed[0])):
        conventions = replace(conventions, add_bos=True, named_tokens={**conventions.named_tokens, "bos_token": bos})
    return conventions, vocabulary


def configured_template(config: dict[str, Any]) -> str | None:
    match config.get("chat_template"):
        case str(template):
            return template
        case list(templates):
            for entry in templates:
                match entry:
                    case {"name": "default", "template": str(template)}:
                        return template
    return None


def _vocabulary(path: Path, description: Description) -> Vocabulary:
    """The decoder is not run, since it cannot stream; it only tells how tokens are spelt."""
    try:
        tokenizer = Tokenizer(description)
    except DescriptionError as error:
        raise ModelError(f"cannot load the tokenizer in {path}; {error}") from None
    decoder = description.get("decoder") or {"type": "no"}
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
    if "ByteLevel" in steps:
        spelt_bytes, leading_space = byte_level.spelt_bytes, False
    elif "ByteFallback" in steps or "Metaspace" in steps:
        spelt_bytes = sentencepiece.spelt_bytes
        leading_space = "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
    else:
        raise ModelError(
            f"{path} has {' and '.join(steps) or 'no'} decoding; ktray reads byte-level and SentencePiece tokenizers"
        )
    pieces = {index: spelt_bytes(token) for token, index in tokenizer.ordinary_tokens().items()}
    added = tokenizer.added_tokens
    for index, token in added.items():
        pieces[index] = added_piece(token.content, token.special)
    by_id = [pieces.get(index, b"") for index in range(max(pieces, default=-1) + 1)]
    return Vocabulary(tokenizer, by_id, leading_space, frozenset(index for index in added if added[index].special))


def _end_tokens(path: Path) -> frozenset[int]:
    value = read_json(path).get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return frozenset(tokens)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """A token is saved either as its text or as an object with the text under "content"."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
