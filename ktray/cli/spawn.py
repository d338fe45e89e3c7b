"""Runs `ktray serve` as a child process, on a free port."""

import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ktray.errors import KtrayError


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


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
