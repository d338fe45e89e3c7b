"""Reads text and JSON files as editors save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from ktray.errors import ModelError


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes."""
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
    if text.startswith("version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    return text


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty one."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value
