"""Recognises what a failed download leaves: too few shards, or something else under a model file's name."""

from collections.abc import Sequence
from pathlib import Path

from ktray.errors import ModelError

START_BYTES = 64


def refuse_missing(shards: Sequence[Path]) -> None:
    if missing := [shard for shard in shards if not shard.exists()]:
        raise ModelError(f"{missing[0]} is missing ({len(missing)} of the {len(shards)} shards in all); download it")


def refuse_impostor(path: Path, start: bytes) -> None:
    """`start` is the file's first `START_BYTES`, or more."""
    start = start[:START_BYTES]
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        raise ModelError(f"{path} is empty; download it again")
    if text.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`, or use `hf download`")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        raise ModelError(
            f"{path} is a web page (HTML or XML), saved in place of the file; download it again with `hf download`"
        )
    if not any(start):
        raise ModelError(f"{path} begins with zeros, as an unfinished download does; download it again")
