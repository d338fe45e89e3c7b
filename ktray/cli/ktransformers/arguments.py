"""Splits a pasted command line into flags. No message shows a value, since one may be a key."""

import difflib
import re
from collections import deque
from collections.abc import Sequence

from ktray.cli.ktransformers.flags import SPELLINGS
from ktray.errors import KtrayError
from ktray.settings import Settings

Flags = dict[str, str | None]  # a bare flag has None

# `ktray serve`'s options are taken too, so that the planner's advice can be followed as it is given.
_OWN_OPTIONS = {name: name for name in (*Settings.model_fields, "verbose") if name != "model"}
_PROTECTIONS = ("api_key", "ssl_keyfile", "ssl_certfile")
_LAUNCHER = re.compile(r"(.*/)?(python[\d.]*|main\.py|ktransformers)|-[mu]|ktransformers\.server\.main")
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def parse_flags(arguments: Sequence[str]) -> Flags:
    """By their full names, each with its last value, in the order of their last use."""
    # Pasted lines bring spaces after a backslash, and carriage returns.
    words = deque(word.strip() for word in arguments)
    while words and _LAUNCHER.fullmatch(words[0]):
        words.popleft()

    flags: Flags = {}
    while words:
        word = words.popleft()
        if word in ("", "\\"):
            continue
        if not word.startswith("--"):
            raise _stray(word, flags)
        spelling, *attached = re.split(r"[=:\s]", word[2:], maxsplit=1)
        value = attached[0] if attached else words.popleft() if words and not words[0].startswith("--") else None
        negated = spelling.startswith("no-") and spelling.replace("-", "_") not in SPELLINGS
        name = _full_name(spelling.removeprefix("no-") if negated else spelling)
        if name in _PROTECTIONS and value == "":  # KTransformers' default, which must not undo an earlier value
            continue
        flags.pop(name, None)
        flags[name] = str(not truth(name, value)) if negated else value
    return flags


def truth(name: str, value: str | None) -> bool:
    if value is not None and value.lower() not in _TRUTHS:
        raise KtrayError(f"--{name} takes True, False or no value")
    return value is None or _TRUTHS[value.lower()]


def is_off(value: str | None) -> bool:
    return value is not None and _TRUTHS.get(value.lower()) is False


def _full_name(spelling: str) -> str:
    name, known = spelling.replace("-", "_"), _OWN_OPTIONS | SPELLINGS
    if name in known:
        return known[name]
    # KTransformers' parser takes any beginning that only one flag has.
    begun = sorted({flag for other, flag in SPELLINGS.items() if name and other.startswith(name)})
    if len(begun) == 1:
        return begun[0]
    close = begun or difflib.get_close_matches(name.lower(), known, 1)
    hint = f"did you mean --{' or --'.join(close)}?" if close else "see `ktray ktransformers --help`"
    raise KtrayError(f"KTransformers has no flag --{spelling}; {hint}")


def _stray(word: str, before: Flags) -> KtrayError:
    if before:
        return KtrayError(
            f"the word after --{[*before][-1]} and its value is not a flag; flags begin with two hyphens, "
            "and a value with spaces needs quotes"
        )
    return KtrayError(
        f"{re.split('[= ]', word)[0]!r} is neither a flag nor KTransformers' server; variables and wrappers such as "
        "numactl go before `ktray`, and the model after --gguf_path"
    )
