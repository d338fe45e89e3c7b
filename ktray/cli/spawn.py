"""Runs `ktray serve` as a child process, on a free port."""

import random
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from ktray.errors import KtrayError

# Above the ports of Ray's workers, and below those that Linux hands out. One of those could be taken by any of the
# connections that Ray opens before the server listens.
_PORTS = range(20000, 32768)


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise KtrayError(f"found no free port between {_PORTS[0]} and {_PORTS[-1]}")


@contextmanager
def spawned_server(model: str, serve_args: Sequence[str]) -> Iterator[str]:
    """Yields the base URL, without /v1. The server's messages go to this process's standard error."""
    command = [sys.executable, "-m", "ktray", "serve", "--port", str(free_port()), *serve_args, "--", model]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            ready = next((line for line in server.stdout if line.startswith("Serving ")), None)
            if ready is None:
                raise KtrayError("the server did not start")
            threading.Thread(target=shutil.copyfileobj, args=(server.stdout, sys.stderr), daemon=True).start()
            yield ready.split()[-1].removesuffix("/v1")
        finally:
            server.terminate()
            server.wait()
