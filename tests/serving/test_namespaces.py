"""`ray start` on three nodes that have a network namespace and an address each, and no route to anything else."""

import contextlib
import ctypes
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.pipeline import Pipeline
from tests.support.ray_cluster import BIN, Cluster, application, end_tree
from tests.support.server import wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

ROLES = ("stages", "stages", "experts")
CLONE_NEWNET = 0x40000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


def address_of(node):
    return f"10.77.0.{node + 1}"


@pytest.fixture
def namespaces():
    """The first has the bridge."""
    names = [f"ktray-{secrets.token_hex(4)}" for _ in ROLES]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip("-n", names[0], "link", "add", "net", "type", "bridge")
        for node, name in enumerate(names):
            if node:
                ip("netns", "add", name)
                ip("-n", names[0], "link", "add", f"port{node}", "type", "veth", "peer", "name", "net", "netns", name)
                ip("-n", names[0], "link", "set", f"port{node}", "master", "net", "up")
            ip("-n", name, "address", "add", f"{address_of(node)}/24", "dev", "net")
            for device in ("lo", "net"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@contextlib.contextmanager
def inside(namespace):
    """For this thread, and the threads and processes that it starts."""
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as outside, open(f"/run/netns/{namespace}") as target:
        assert libc.setns(target.fileno(), CLONE_NEWNET) == 0
        try:
            yield
        finally:
            libc.setns(outside.fileno(), CLONE_NEWNET)


@pytest.fixture
def cluster(namespaces):
    with tempfile.TemporaryDirectory(dir="/tmp") as home, inside(namespaces[0]), contextlib.ExitStack() as nodes:
        cluster = Cluster(Path(home), {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"})
        cluster.process, cluster.nodes = psutil.Process(), []
        for node, (name, role) in enumerate(zip(namespaces, ROLES, strict=True)):
            head = ["--head", "--port=6379", f"--dashboard-port={cluster.dashboard_port}"]
            options = [f"--address={address_of(0)}:6379"] if node else head
            options += [f"--node-ip-address={address_of(node)}", f"--labels=ktray.role={role}", "--num-cpus=1"]
            command, log = [BIN / "ray", "start", "--block", "--object-store-memory=300000000"], Path(home) / name
            with log.open("w") as output, inside(name):
                cluster.nodes.append(psutil.Popen([*command, *options], env=cluster.env, stdout=output, stderr=output))
            nodes.callback(end_tree, cluster.nodes[-1])
            wait_until(lambda log=log: "Ray runtime started" in log.read_text() or cluster.nodes[-1].poll())
            assert cluster.nodes[-1].poll() is None, log.read_text()
        yield cluster


def test_stages_on_two_nodes_and_experts_on_a_third_give_the_tokens_of_one_node(cluster, namespaces):
    model = tiny_model("qwen3", "gguf-quant")
    requests = varied_requests(model, 8, 100, 100)
    with Pipeline(model.path, kv_tokens=8192) as pipeline:
        expected = pipeline.generate(requests)
    cluster.deploy(application(model=str(model.path), nodes=3))

    def nodes_of(title):
        known = [os.stat(f"/run/netns/{name}").st_ino for name in namespaces]
        return sorted(known.index(os.stat(f"/proc/{each.pid}/ns/net").st_ino) for each in cluster.processes(title))

    assert (nodes_of("StageActor"), nodes_of("ShardActor")) == ([0, 1], [2])
    assert Streams(cluster, requests).result() == expected
    streams = Streams(cluster, requests).in_decode()
    cluster.processes("StageActor")[1].kill()
    assert streams.result() == expected
