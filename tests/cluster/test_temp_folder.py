"""Restoring a temporary folder. No test here needs Ray."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.server import wait_until

KEEP = "import sys, pathlib, ktray.cluster.temp_folder as t; t.keep_folder(pathlib.Path(sys.argv[1])); print(); input()"


@pytest.fixture
def root():
    """Not below `tmp_path`, which is too long for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        (root := Path(parent, "temp/ray")).mkdir(0o700, parents=True)
        yield root


def keeper(root):
    process = subprocess.Popen([sys.executable, "-uc", KEEP, root], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdout.readline()
    return process


def connects(path):
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(path)) == 0


def test_a_removed_folder_gets_its_sockets_and_small_files_back_but_no_logs(root):
    (root / "logs/serve").mkdir(parents=True)
    (root / "logs/old.log").write_text("line")
    (root / "token").touch(0o600)
    (root / "token").write_text("secret")
    (root / "latest").symlink_to("logs")
    with socket.create_server(str(root / "raylet"), family=socket.AF_UNIX), keeper(root) as process:
        for _ in range(2):
            shutil.rmtree(root.parent)
            wait_until(lambda: connects(root / "raylet") and len(os.listdir(root)) == 4)
            wait_until(lambda: (root / "latest/serve").is_dir() and (root / "token").exists())
            assert (root / "token").read_text() == "secret"
            assert [path.stat().st_mode & 0o777 for path in (root, root / "token")] == [0o700, 0o600]
            assert os.listdir(root / "logs") == ["serve"]
        process.kill()


def test_a_later_keeper_takes_over_a_socket_that_an_earlier_one_restored(root):
    with socket.create_server(str(root / "raylet"), family=socket.AF_UNIX), keeper(root) as first:
        (root / "raylet").unlink()
        wait_until(lambda: connects(root / "raylet"))
        with keeper(root) as second:
            first.kill()
            first.wait()
            wait_until(lambda: connects(root / "raylet"))
            second.kill()
