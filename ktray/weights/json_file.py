"""Reads the JSON files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from ktray.errors import ModelError, format_bytes
from ktray.weights.impostors import refuse_impostor

MAX_JSON_BYTES = 64 << 20  # the index of Kimi-K2's 140,000 tensors takes 13 MiB


def read_json(path: Path) -> dict[str, Any]:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    refuse_impostor(path, text)
    if len(text) > MAX_JSON_BYTES:
        raise ModelError(f"{path} is larger than {format_bytes(MAX_JSON_BYTES)}, which no model's JSON file is")
    try:
        content = json.loads(text)
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not valid Unicode at byte {error.start}; save it as UTF-8") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise ModelError(f"{path} is nested too deeply; it is damaged") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
