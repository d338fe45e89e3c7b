"""Finds what `--tokenizer` and `--chat-template` name."""

import os
from pathlib import Path

from ktray.chat.files import read_json, read_text
from ktray.chat.from_folder import configured_template
from ktray.errors import ModelError
from ktray.settings import Settings
from ktray.weights.file_names import holds_tokenizer
from ktray.weights.locate import is_hub_id, locate_model


def locate_tokenizer(name: str) -> Path:
    """A folder, a JSON file or a GGUF file."""
    path = Path(os.path.expanduser(name)).absolute()
    is_json = path.suffix.lower() == ".json"
    if (is_json and os.path.isfile(path)) or holds_tokenizer(path):
        return path
    is_mistyped_file = is_json and name.count("/") == 1  # which looks like a hub id
    if not os.path.exists(path) and (is_mistyped_file or not is_hub_id(name)):
        raise ModelError(f"--tokenizer {name} does not exist; give a hub id, a folder, a tokenizer.json or a GGUF file")
    try:
        return locate_model(name, weights=False)
    except ModelError as error:
        raise ModelError(f"--tokenizer: {error}") from None


def read_chat_template(value: str) -> str:
    """Only what has Jinja tags is a template, so that a mistyped path does not become every prompt."""
    path = Path(os.path.expanduser(value))
    if not os.path.exists(path):  # unlike `Path.exists`, this takes a text that is too long for a path
        if _has_tags(value):
            return value
        raise ModelError(f"--chat-template {value} is neither a file that exists nor a template with Jinja tags")
    source = configured_template(read_json(path)) if path.suffix.lower() == ".json" else read_text(path)
    if not source or not _has_tags(source):
        raise ModelError(f"--chat-template {value} holds no Jinja template")
    return source


def with_portable_overrides(settings: Settings) -> Settings:
    """The same overrides, for processes that have another working folder or home."""
    tokenizer, template = settings.tokenizer, settings.chat_template
    if tokenizer and os.path.exists(path := os.path.expanduser(tokenizer)):
        tokenizer = str(Path(path).absolute())
    if template and os.path.exists(os.path.expanduser(template)):
        template = read_chat_template(template)
    return settings.model_copy(update={"tokenizer": tokenizer, "chat_template": template})


def _has_tags(text: str) -> bool:
    return "{{" in text or "{%" in text
