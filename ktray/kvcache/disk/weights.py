"""Digests of a model's weight files, and a memo that saves reading them at every start."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from ktray.kvcache.disk.folder import open_root, publish, read_record, seal, unseal
from ktray.kvcache.disk.ledger import locked
from ktray.weights.watch import weight_paths

_MEMO = "weights"
_MOST_REMEMBERED = 4096
_SETTLED_NS = 2 * 10**9  # a file changed more lately could change again within the same tick of its timestamps


class WeightFiles:
    """As they are when this is made."""

    def __init__(self, model: Path) -> None:
        self._files = {path: path.stat() for path in weight_paths(model)}

    def digests(self, folder: Path) -> list[bytes]:
        """Each is remembered in the cache's folder as soon as it is known, so an interrupted start loses one file's."""
        memo: dict[bytes, bytes] = {}
        with suppress(OSError), open_root(folder) as root:
            memo = _load_memo(root)
        keys = {path: _memo_key(path, status) for path, status in self._files.items()}
        for path, key in keys.items():
            if key not in memo:
                is_settled = self._files[path].st_ctime_ns < time.time_ns() - _SETTLED_NS
                with path.open("rb", buffering=0) as file:
                    memo[key] = hashlib.file_digest(file, "sha256").digest()
                if is_settled and _memo_key(path, path.stat()) == key:
                    _remember(folder, key, memo[key])
        return [memo[key] for key in keys.values()]

    def changed(self) -> Path | None:
        """A file that was written to or replaced since. One that is gone is still what the stages have mapped."""
        for path, then in self._files.items():
            with suppress(OSError):
                now = path.stat()
                if (now.st_ino, now.st_size, now.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
                    return path
        return None


def _load_memo(root: int) -> dict[bytes, bytes]:
    data = unseal(read_record(root, _MEMO))
    return {data[i : i + 32]: data[i + 32 : i + 64] for i in range(0, len(data) - 63, 64)}


def _remember(folder: Path, key: bytes, digest: bytes) -> None:
    with suppress(OSError), open_root(folder, make=True) as root, locked(root):
        records = [*map(b"".join, (_load_memo(root) | {key: digest}).items())]
        publish(root, root, _MEMO, seal(b"".join(records[-_MOST_REMEMBERED:])))


def _memo_key(path: Path, status: os.stat_result) -> bytes:
    """The path stands in for the device, whose number changes with every mount of some file systems."""
    numbers = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    return hashlib.sha256(numbers.encode() + os.fsencode(os.path.realpath(path))).digest()
