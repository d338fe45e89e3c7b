"""Reads the vocabulary of a Hugging Face model folder."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders

from ktray.chat.byte_level import spelt_bytes
from ktray.chat.vocabulary import Vocabulary
from ktray.errors import ModelError


def read_folder_vocabulary(folder: Path) -> Vocabulary:
    end_tokens = _end_tokens(folder / "generation_config.json") | _end_tokens(folder / "config.json")
    if not (folder / "tokenizer.json").exists():
        return Vocabulary(frozenset(end_tokens))

    tokenizer = _tokenizer(folder / "tokenizer.json")
    config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    named_tokens = _named_tokens(config)
    ids = {name: tokenizer.token_to_id(token) for name, token in named_tokens.items()}
    if (eos := ids.get("eos_token")) is not None:
        end_tokens.add(eos)
    # Older folders ask for a BOS in the config, newer ones in the tokenizer's post-processor.
    bos = ids.get("bos_token")
    wants_bos = config.get("add_bos_token") or tokenizer.encode("").ids[:1] == [bos]
    return Vocabulary(
        frozenset(end_tokens),
        tokenizer,
        _pieces(tokenizer),
        bos=bos if wants_bos else None,
        chat_template=_chat_template(folder, config),
        named_tokens=named_tokens,
    )


def _tokenizer(path: Path) -> Tokenizer:
    text = _read_text(path)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"{path} is not a valid tokenizer: {error}") from None
    if not isinstance(tokenizer.decoder, decoders.ByteLevel):
        kind = type(tokenizer.decoder).__name__ if tokenizer.decoder else "no"
        raise ModelError(f"{path} has {kind} decoding; ktray reads only byte-level tokenizers")
    # Settings left over from training would cut or pad prompts in silence.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _pieces(tokenizer: Tokenizer) -> list[bytes]:
    pieces = {index: spelt_bytes(token) for token, index in tokenizer.get_vocab(with_added_tokens=False).items()}
    for index, token in tokenizer.get_added_tokens_decoder().items():
        pieces[index] = b"" if token.special else token.content.encode()
    return [pieces.get(index, b"") for index in range(max(pieces, default=-1) + 1)]


def _end_tokens(path: Path) -> set[int]:
    value = _read_json(path).get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) for token in tokens):
        raise ModelError(f"{path}: eos_token_id must be a token id or a list of them, not {value!r}")
    return set(tokens)


def _named_tokens(config: dict[str, Any]) -> dict[str, str]:
    """A token is saved either as its text or as an object with the text under "content"."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return _read_text(path)
    match config.get("chat_template"):
        case str(template):
            return template
        case list(templates):
            for entry in templates:
                match entry:
                    case {"name": "default", "template": str(template)}:
                        return template
    return None


def _read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty one."""
    if not path.exists():
        return {}
    try:
        value = json.loads(_read_text(path))
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
