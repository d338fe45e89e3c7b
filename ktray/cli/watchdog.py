"""Makes sure that nothing outlives `ktray serve`, however it ends.

Some of Ray's processes survive their driver. So the command forks, both halves adopt the orphans below them,
and whichever half is left when the other ends kills them all and removes the scratch folder.
"""

import contextlib
import ctypes
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_UNDER_NOHUP = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([] if _UNDER_NOHUP else [signal.SIGHUP]))
_GRACE_SECONDS = 30
_ECHO_SECONDS = 1.0
_LONGEST_SCRATCH_PARENT = 20  # Ray's sockets go below it, and a socket's path has at most 107 bytes


def fork_under_watchdog(drain_seconds: float) -> Path:
    """Returns a scratch folder, in the child. The parent exits as the child does. Call before any thread starts."""
    short = len(tempfile.gettempdir()) <= _LONGEST_SCRATCH_PARENT
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    scratch = Path(tempfile.mkdtemp(prefix="ktray-", dir=None if short else "/tmp"))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if child := os.fork():
        status = _wait_for(child, _GRACE_SECONDS + math.ceil(drain_seconds))
        _clean_up(scratch)
        os._exit(status)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    interrupt_on_signals()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    return scratch


def interrupt_on_signals() -> None:
    """Each raises KeyboardInterrupt, but for an echo: Ctrl-C arrives twice, from the terminal and from the parent."""
    last = -math.inf

    def interrupt(number: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() > last + _ECHO_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in _STOP_SIGNALS:
        signal.signal(number, interrupt)


@contextlib.contextmanager
def deaf_children() -> Iterator[None]:
    """Processes that start inside, and their descendants, get no stop signal. This one gets its own afterwards.

    A service manager may signal every process at once, and requests can finish only if Ray's stay.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        interrupt_on_signals()  # in case a library has put in a handler of its own
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def clean_up_and_exit(scratch: Path, status: int) -> NoReturn:
    """In a fresh program, since Ray's threads would end this one halfway, when they find their raylet gone."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would turn a pending signal into an OSError
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(OSError):
        os.execv(sys.executable, [sys.executable, "-P", __file__, str(scratch), str(status)])
    _clean_up(scratch)
    os._exit(status)


def _clean_up(scratch: Path) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline:
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    shutil.rmtree(scratch, ignore_errors=True)


def _wait_for(child: int, grace_seconds: int) -> int:
    """Reaps adopted orphans meanwhile. A child that is asked to stop and does not is killed."""
    stopping = False

    def stop(number: int, frame: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            signal.alarm(grace_seconds)
        stopping = True
        os.kill(child, signal.SIGKILL if number == signal.SIGALRM else signal.SIGTERM)

    for number in (*_STOP_SIGNALS, signal.SIGALRM):
        signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    while (ended := os.wait())[0] != child:
        pass
    signal.pthread_sigmask(signal.SIG_BLOCK, (*_STOP_SIGNALS, signal.SIGALRM))
    status = os.waitstatus_to_exitcode(ended[1])
    if status < 0 and not stopping:
        print(f"ktray: the server was ended by {signal.Signals(-status).name}", file=sys.stderr, flush=True)
    return 0 if stopping else 128 - status if status < 0 else status


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


if __name__ == "__main__":
    _clean_up(Path(sys.argv[1]))
    sys.exit(int(sys.argv[2]))
