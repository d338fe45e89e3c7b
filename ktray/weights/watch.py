"""Notices when a model's files change under a running server.

Weights are mapped, so a write to their file changes the model at once. A file that is renamed over or deleted stays
mapped as it was, and matters only to a process that has yet to open it.
"""

import contextlib
import ctypes
import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from ktray.weights.file_names import gguf_shards
from ktray.weights.safetensors_folder import safetensors_shards

_IN_MODIFY = 2
_EVENT = struct.Struct("iIII")  # `inotify_event`, which has no name when the watch is on a file
_libc = ctypes.CDLL(None)


class Stamp(NamedTuple):
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int  # also changes with the file's owner, mode or links

    @classmethod
    def of(cls, path: Path) -> Self | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def weight_paths(model: Path) -> list[Path]:
    return safetensors_shards(model) if model.is_dir() else gguf_shards(model)


@dataclass(frozen=True)
class ModelFiles:
    """The stamps of a model's files at one moment, on one node."""

    model: Path
    weights: dict[Path, Stamp | None]
    configs: dict[Path, Stamp | None]  # these are read while loading, and never mapped

    @classmethod
    def of(cls, model: Path) -> Self:
        configs = [model / "config.json", model / "model.safetensors.index.json"] if model.is_dir() else []
        return cls(model, *({path: Stamp.of(path) for path in paths} for paths in (weight_paths(model), configs)))

    def replaced(self) -> Path | None:
        """A file that a process would now find changed, replaced or missing if it opened the model."""
        for path, then in (self.weights | self.configs).items():
            now = Stamp.of(path)
            if (now and now[:3]) != (then and then[:3]):
                return path
        return None


class WeightWatch:
    """Tells whether mapped weights have been written to. It holds one file descriptor, however many files there are.

    Linux updates a file's mtime before it changes the bytes, so an unchanged mtime vouches for everything that was
    read before it was checked. inotify reports a write only afterwards, but it covers what the mtime misses: a writer
    that restores the old mtime, and a file that is written to under another name.
    """

    def __init__(self, files: ModelFiles) -> None:
        self._stamps = files.weights
        self._inotify = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched: dict[int, Path] = {}
        # Where inotify is not to be had, or came too late, any change of a file's stamp has to count as a write.
        self._unwatched: set[Path] = set()
        self._overwritten: Path | None = None
        for path, stamp in self._stamps.items():
            number = _libc.inotify_add_watch(self._inotify, os.fsencode(path), _IN_MODIFY)
            if number >= 0 and Stamp.of(path) == stamp:
                self._watched[number] = path
            else:
                self._unwatched.add(path)

    def overwritten(self) -> Path | None:
        """A file that has been written to or truncated. It takes one `stat` for each file."""
        # In this order, since a writer can restore an mtime only after inotify has reported its write.
        self._overwritten = self._overwritten or self._by_stamp() or self._by_inotify()
        return self._overwritten

    def __del__(self) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)

    def _by_stamp(self) -> Path | None:
        for path, then in self._stamps.items():
            if (now := Stamp.of(path)) == then:
                continue
            if path in self._unwatched or (now and then and now.inode == then.inode and now[:3] != then[:3]):
                return path
        return None

    def _by_inotify(self) -> Path | None:
        with contextlib.suppress(BlockingIOError):
            while self._watched:
                for number, mask, _, _ in _EVENT.iter_unpack(os.read(self._inotify, 256 * _EVENT.size)):
                    if mask & _IN_MODIFY and number in self._watched:
                        return self._watched[number]
        return None
