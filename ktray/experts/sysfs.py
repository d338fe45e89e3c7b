"""Reads the small text files of /sys and /proc, any of which a kernel or a sandbox may leave out."""

import re
from pathlib import Path


def read_text(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_number(file: Path) -> int | None:
    """None also for "max" and -1, by which Linux says that there is no limit or no value."""
    text = read_text(file)
    return int(text) if text.isdecimal() else None


def read_fields(file: Path) -> dict[str, int]:
    """For a file with a name and a number on each line, such as a node's meminfo. Kilobytes become bytes."""
    lines = re.findall(r"(\S+?):?\s+(\d+)( kB)?$", read_text(file), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}
