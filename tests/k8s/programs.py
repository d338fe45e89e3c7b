"""The programs that `make test-full` installs."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
K8S = ROOT / "k8s"


def find(name):
    folders = [str(ROOT / ".venv/tools/bin"), str(ROOT / ".venv/bin"), *os.get_exec_path()]
    path = shutil.which(name, path=os.pathsep.join(folders))
    return path or pytest.skip(f"needs {name}, which `make test-full` installs if micromamba is on PATH")


class RefusedError(Exception):
    """A program ended with an error, and this is all that it printed."""


def run(name, *arguments, **options):
    done = subprocess.run([find(name), *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        raise RefusedError(done.stdout + done.stderr)
    return done.stdout


@contextlib.contextmanager
def running(name, options, folder):
    """Its log is in the folder."""
    command = [find(name), *(f"--{option}={value}" for option, value in options.items())]
    with open(folder / f"{name}.log", "w") as log, subprocess.Popen(command, stdout=log, stderr=log, env={}) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process, seconds=180):
    """A refusal, or no connection, means not yet."""
    deadline = time.monotonic() + seconds
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(RefusedError, OSError):
            if condition():
                return
        time.sleep(0.5)
    raise RuntimeError(f"{process.args} has ended or is stuck; its log is in the test's folder")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
