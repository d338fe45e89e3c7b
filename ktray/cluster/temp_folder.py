"""Puts Ray's temporary folder back if a cleaner removes it. Without that folder, no new actor can start.

A socket's file cannot be made again. But a descriptor keeps it alive, and a link to `/proc/PID/fd/N` still connects.
"""

import contextlib
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

_LOOK_SECONDS = 0.25
_LARGEST_FILE = 64 << 10  # those that matter hold a token or a port
_BULKY_FOLDERS = ("logs", "runtime_resources")  # of these, only the folders directly inside are needed


def keep_folder(root: Path) -> None:
    """Restores what it holds now, for as long as this process lives."""
    threading.Thread(target=FolderKeeper(root).run, name="temp folder", daemon=True).start()


class FolderKeeper:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._makers: dict[Path, Callable[[], object]] = {}  # parents first
        self._record(root)
        with contextlib.suppress(OSError):  # systemd-tmpfiles leaves a locked folder alone
            fcntl.flock(os.open(root, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)

    def run(self) -> None:
        """Waits until no more is being removed, since `rm -r` fails on a folder that fills again."""
        before: list[Path] = []
        while True:
            time.sleep(_LOOK_SECONDS)
            missing = [path for path in self._makers if not os.path.exists(path)]
            if missing == before:
                self._restore(missing)
            before = missing

    def _restore(self, missing: list[Path]) -> None:
        for path in missing:
            with contextlib.suppress(OSError):  # such as a full disk; it is tried again
                # Another user may have taken the folder's name meanwhile, and must not be given Ray's token.
                if path == self._root or self._root.stat().st_uid == os.geteuid():
                    if path.is_symlink() and not path.exists():  # left by another keeper, which has ended
                        path.unlink()
                    self._makers[path]()

    def _record(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            status, is_bulky = path.stat(), path.parent.name in _BULKY_FOLDERS and path != self._root
            mode = status.st_mode
            if stat.S_ISSOCK(mode):
                self._makers[path] = partial(path.symlink_to, f"/proc/{os.getpid()}/fd/{os.open(path, os.O_PATH)}")
            elif path.is_symlink():
                self._makers[path] = partial(path.symlink_to, path.readlink())
            elif stat.S_ISDIR(mode):
                self._makers[path] = partial(path.mkdir, stat.S_IMODE(mode), parents=True)
                for child in [] if is_bulky else path.iterdir():
                    self._record(child)
            elif stat.S_ISREG(mode) and not is_bulky and status.st_size <= _LARGEST_FILE:
                self._makers[path] = partial(_write, path, path.read_bytes(), stat.S_IMODE(mode))


def _write(path: Path, content: bytes, mode: int) -> None:
    """Whole or not at all, since a file that exists is not written again."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.touch(mode)
    draft.write_bytes(content)
    draft.rename(path)
