"""Standard output and error for a server, which must not end or wait because its log cannot be written."""

import contextlib
import io
import os
import select
import sys

_PATIENCE_SECONDS = 1.0  # for a reader that is merely slow


def lose_unwritable_output() -> None:
    """From now on, what a full disk, a closed pipe or a reader that has stopped does not take is dropped."""
    streams = sys.stdout, sys.stderr  # either is None if the process was started without it
    sys.stdout, sys.stderr = (stream and lossy_text(stream.fileno(), stream.encoding) for stream in streams)


def lossy_text(descriptor: int, encoding: str) -> io.TextIOWrapper:
    file = _LossyFile(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, encoding, errors="backslashreplace", line_buffering=True)


class _LossyFile(io.FileIO):
    _is_stalled = False

    def write(self, data: bytes, /) -> int:  # type: ignore[override]
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest and self._has_room():
                rest = rest[os.write(self.fileno(), rest[: select.PIPE_BUF]) :]  # a longer write could block
        return len(data)

    def _has_room(self) -> bool:
        self._is_stalled = not select.select([], [self], [], 0 if self._is_stalled else _PATIENCE_SECONDS)[1]
        return not self._is_stalled
