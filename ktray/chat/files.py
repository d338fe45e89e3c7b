"""Reads text and JSON files as editors save them."""

import codecs
from pathlib import Path
from typing import Any

from ktray.errors import ModelError
from ktray.weights import json_file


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
    return json_file.read_json(path) if path.exists() else {}
