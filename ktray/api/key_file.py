"""Reads `--api-key-file`. No message here quotes the file, since any word in it may be a key."""

import re
from pathlib import Path

from ktray.api.errors import logger
from ktray.chat.files import read_text
from ktray.errors import KtrayError, ModelError

_COMMENT = r"(?:\s+#.*)?"
_NAMED = re.compile(rf"(?P<name>\w[\w .@+'-]*?)\s*:\s*(?P<key>\S+){_COMMENT}")
_UNNAMED = re.compile(rf'"(?P<key>[^"]*)"{_COMMENT}')
# A name, a column's title or a placeholder such as `null` must never become a key.
_STRONG_KEY = re.compile(r"(?=.*\d)[\w.~+/-]{16,}=*", re.ASCII)
_LOOKS_LIKE_KEY = re.compile(r"sk-\S+|(?=.*\d)[\w+/-]{32,}", re.ASCII)


def read_key_file(file: str) -> dict[str, str]:
    """Each key with its name, which is empty if it has none. A file of one line is one key, whatever it holds."""
    source = f"--api-key-file {file}"
    try:
        text = read_text(Path(file).expanduser())
    except ModelError as error:
        raise KtrayError(f"--api-key-file: {error}") from None
    if len(text.strip().splitlines()) <= 1:
        if re.search(r"[\s:,]|=[^=]", key := checked_key(text, source)):
            logger.warning(f"{source} has one line, so all of it is the key; for `NAME: KEY`, add a line with a #")
        return {key: ""}
    names: dict[str, str] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        place = f"line {number} of {source}"
        name, key = _split(line, place)
        if not name and "" in names.values():
            raise KtrayError(f"{place} is a second key without a name; write each as `NAME: KEY`")
        if names.setdefault(key, name) != name:
            raise KtrayError(f"{place} repeats an earlier key under another name; give each name its own key")
    if not names:
        raise KtrayError(f"{source} holds no key; write one, or a line `NAME: KEY` for each")
    return names


def checked_key(text: str, source: str) -> str:
    """An empty one is an error, since it most often comes from a secret that was never filled in."""
    if not (key := text.strip()) or not (key.isascii() and key.isprintable()):
        raise KtrayError(f"{source} must hold a key of one line, in printable ASCII")
    return key


def _split(line: str, place: str) -> tuple[str, str]:
    if match := _UNNAMED.fullmatch(line):
        return "", checked_key(match["key"], place)
    if not (match := _NAMED.fullmatch(line)):
        raise KtrayError(f"{place} is not `NAME: KEY`; write each key so, or one without a name in double quotes")
    name, key = match.group("name", "key")
    if _LOOKS_LIKE_KEY.fullmatch(name):
        raise KtrayError(f"{place} seems to begin with its key, and names are logged; write `NAME: KEY`")
    if not _STRONG_KEY.fullmatch(key):
        raise KtrayError(
            f"{place} needs a key of 16 or more letters, digits and -._~+/ after its name, with a digit and without "
            "quotes; `openssl rand -hex 16` makes one"
        )
    return name, key
