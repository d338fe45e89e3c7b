"""Reads `--api-key-file`. No message here quotes the file, since any word in it may be a key."""

import re
from pathlib import Path

from ktray.api.errors import logger
from ktray.chat.files import read_text
from ktray.errors import KtrayError, ModelError

_QUOTED = r""""[^"]*"|'[^']*'"""
_END = r"\s*,?(?:\s+\#.*)?"  # JSON's comma, and a comment
_NAMED = re.compile(
    rf"""(?:export\s+|-\s+)?
    (?P<name>{_QUOTED}|[^\s:=,;"'#][^:=,;"'#]*?)
    (?:\s*[:=,;]\s*|\s+(?![A-Za-z]+(?:\s|$)))  # two plain words are a title or a full name
    (?P<key>{_QUOTED}|[^\s:=,;"'#][^\s,;"']*?){_END}""",
    re.VERBOSE,
)
# Without quotes it must be long and have a digit, so that a name whose key was forgotten does not become a key.
_UNNAMED = re.compile(rf"""(?P<name>)(?P<key>{_QUOTED}|(?=\S*\d)[^\s:=,;"'#@]{{16,}}=*)(?:\s+#.*)?""")
_WITHOUT_KEY = re.compile(r"#.*|[{}]|---|")
_COLUMN_TITLE = re.compile(r"(api[ _-]?)?(key|token|secret)", re.IGNORECASE)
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
        if _WITHOUT_KEY.fullmatch(line):
            continue
        place = f"line {number} of {source}"
        name, key = _split(line, place)
        if not names and _COLUMN_TITLE.fullmatch(key):
            continue
        if not name and "" in names.values():
            raise KtrayError(f"{place} is a second key without a name; write each as `NAME: KEY`")
        if names.setdefault(checked_key(key, place), name) != name:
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
    if not (match := _UNNAMED.fullmatch(line) or _NAMED.fullmatch(line)):
        raise KtrayError(
            f"{place} is not `NAME: KEY`; a key that is a plain word, or has spaces or commas, needs quotes"
        )
    name, key = (part.strip("\"'").strip() for part in match.group("name", "key"))
    if _LOOKS_LIKE_KEY.fullmatch(name):
        raise KtrayError(f"{place} seems to begin with its key, and names are logged; write `NAME: KEY`")
    return name, key
