"""The Ray that `ktray serve` starts, on a machine with many CPUs and on one with a small /dev/shm."""

import subprocess
import sys

import pytest

from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.server import KTRAY, Server, complete
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

FORM = "gguf-f16"
# The embedded Ray would ignore an inherited RAY_OVERRIDE_RESOURCES, so it goes among ktray's own variables.
WITH_24_CPUS = """
import os, runpy
from ktray.cluster import environment
os.cpu_count = lambda: 24
environment._FRUGAL["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 24}'
runpy.run_module("ktray", run_name="__main__")
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", FORM)


def test_no_idle_worker_is_started_for_each_cpu(model):
    with Server(model.path, "--device", "cpu", command=(sys.executable, "-c", WITH_24_CPUS)) as server:
        server.wait_until_ready()
        (raylet,) = (process for process in server.processes() if process.name() == "raylet")
        assert "--maximum_startup_concurrency=24" in raylet.cmdline()
        started = [*server.scratch.glob("*/ray/session_latest/logs/python-core-worker-*")]
        assert 8 <= len(started) <= 14


@pytest.mark.parametrize(("size", "in_memory"), [("64m", True), ("1m", False)])
def test_a_small_shm_serves_and_holds_the_store_if_it_can(model, size, in_memory):
    mount = f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"'
    with_shm = ("unshare", "--mount", "sh", "-c", mount, "sh")
    if subprocess.run([*with_shm, "true"], capture_output=True).returncode:
        pytest.skip("it takes root to mount another /dev/shm")
    with Server(model.path, "--device", "cpu", command=(*with_shm, *KTRAY)) as server:
        (request,) = greedy_requests(model, [40], 8)
        assert_greedy(model, request, complete(server.wait_until_ready().client, request), tolerance("cpu", FORM))
        (shard,) = server.processes("ShardActor")
        (store,) = (area.path for area in shard.memory_maps() if "/plasma" in area.path)
        assert store.startswith("/dev/shm/") == in_memory
        assert ("object store is a file on disk" in server.output) != in_memory
