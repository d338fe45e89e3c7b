"""A Ray cluster of several nodes on this machine, to which `serve deploy` sends applications.

`ray.cluster_utils` runs in a process of its own, since Ray keeps its token and its address in globals.
"""

import contextlib
import copy
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from ktray.cli.spawn import free_port
from ktray.cluster.environment import embedded_environment
from tests.support.server import Endpoint, is_healthy, wait_until

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def application(**args):
    """A config for `deploy`. `deployments` are Serve's overrides."""
    overrides = {"deployments": args.pop("deployments")} if "deployments" in args else {}
    return {"applications": [{"name": "ktray", "import_path": "ktray.app:build", "args": args} | overrides]}


class Cluster(Endpoint):
    def __init__(self, home, env):
        super().__init__(f"http://127.0.0.1:{free_port()}")
        self.home, self.dashboard_port = home, free_port()
        self.env = os.environ | embedded_environment(home) | {"RAY_AUTH_MODE": "token", "PYTHONUNBUFFERED": "1"} | env

    def serve(self, *arguments):
        command = [BIN / "serve", *arguments, "--address", f"http://127.0.0.1:{self.dashboard_port}"]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def status(self):
        """Of the only application, if there is one."""
        return next(iter(yaml.safe_load(self.serve("status"))["applications"].values()), {})

    def submit(self, config):
        config = copy.deepcopy(config)
        config.setdefault("http_options", {}).update(host="127.0.0.1", port=int(self.url.rpartition(":")[2]))
        (self.home / "config.yaml").write_text(yaml.safe_dump(config))
        self.serve("deploy", self.home / "config.yaml")

    def deploy(self, config):
        """Returns the application's address, once it is ready."""
        self.submit(config)
        self.wait_until_healthy()
        return self.url

    def wait_until_healthy(self):
        try:
            wait_until(lambda: is_healthy(self.url), 400)
        except AssertionError as error:
            raise AssertionError(self.status()) from error


class LocalCluster(Cluster):
    def __init__(self, home, env):
        super().__init__(home, env)
        self.raylets = []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-m", __name__], env=self.env, cwd=ROOT, **pipes)

    def add_node(self, **options):
        """Takes those of `cluster_utils`."""
        head = {} if self.raylets else {"include_dashboard": True, "dashboard_port": self.dashboard_port}
        print(json.dumps(head | options), file=self.process.stdin, flush=True)
        self.address, pid = json.loads(next(line for line in self.process.stdout if line.startswith("[")))
        self.raylets.append(psutil.Process(pid))

    def node_of(self, process):
        return next(index for index, raylet in enumerate(self.raylets) if raylet in process.parents())

    def lose_node(self, index):
        end_tree(self.raylets[index])


def end_tree(root):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def started_cluster(nodes, env=None):
    """The first of `nodes` is the head."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        cluster = LocalCluster(Path(home), env or {})
        with cluster.process:
            try:
                for node in nodes:
                    cluster.add_node(**node)
                yield cluster
            finally:
                end_tree(psutil.Process(cluster.process.pid))


def main():
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    for line in sys.stdin:
        common = {"node_ip_address": "127.0.0.1", "object_store_memory": 300 << 20, "num_gpus": 0}
        node = cluster.add_node(**common | json.loads(line))
        print(json.dumps([cluster.address, node.all_processes["raylet"][0].process.pid]), flush=True)


if __name__ == "__main__":
    main()
