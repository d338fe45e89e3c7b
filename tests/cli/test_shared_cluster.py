"""A cluster started by `ray start`, as docs/deployment.md describes: `serve deploy`, and `ktray serve --address`."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import yaml

from ktray.cli.spawn import free_port
from ktray.cluster.environment import embedded_environment
from tests.support.granite import GRANITE, granite_folder
from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.server import Server, client_for, complete, is_healthy, wait_until
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
CONFIG = Path(__file__).parents[2] / "configs/granite-cpu.yaml"


@dataclass
class Head:
    process: psutil.Popen
    address: str
    dashboard: str
    env: dict

    def serve(self, *arguments):
        command = [BIN / "serve", *arguments, "--address", self.dashboard]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=True).stdout

    def actors(self):
        titles = []
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                titles += child.cmdline()[:1]
        return [title for title in titles if "StageActor" in title or "ShardActor" in title]


@pytest.fixture
def head():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        env = os.environ | embedded_environment(Path(home)) | {"RAY_AUTH_MODE": "token", "PYTHONUNBUFFERED": "1"}
        port, dashboard, log = free_port(), free_port(), Path(home) / "log"
        options = ["--node-ip-address=127.0.0.1", f"--port={port}", f"--dashboard-port={dashboard}"]
        command = [BIN / "ray", "start", "--head", "--block", "--object-store-memory=500000000", *options]
        with log.open("w") as output:
            process = psutil.Popen(command, env=env, stdout=output, stderr=output)
        try:
            wait_until(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Head(process, f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}", env)
        finally:
            started = [process, *process.children(recursive=True)] if process.poll() is None else []
            for member in started:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(started, 5)


def test_the_example_config_serves_granite(head, tmp_path):
    granite_folder()
    config, port = yaml.safe_load(CONFIG.read_text()), free_port()
    config["http_options"]["port"] = port
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    head.serve("deploy", tmp_path / "config.yaml")
    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: is_healthy(url), 400)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = client_for(url).chat.completions.create(model=GRANITE, messages=question, temperature=0, max_tokens=16)
    assert "Paris" in answer.choices[0].message.content

    config["applications"][0]["args"]["chunk_sise"] = 64
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    head.serve("deploy", tmp_path / "config.yaml")
    wait_until(lambda: "did you mean chunk_size" in " ".join(head.serve("status").split()))

    head.serve("shutdown", "--yes")
    wait_until(lambda: not head.actors())


def test_ktray_serve_joins_the_cluster_and_leaves_it_running(head):
    model = tiny_model("qwen3", "safetensors")
    (request,) = greedy_requests(model, [9], 8)
    with Server(model.path, "--address", head.address, "--device", "cpu", env=head.env) as server:
        tokens = complete(server.wait_until_ready().client, request)
        assert len(head.actors()) == 2
    assert_greedy(model, request, tokens, tolerance("cpu", "safetensors"))
    assert server.process.returncode == 0
    wait_until(lambda: not head.actors())
    assert yaml.safe_load(head.serve("status"))["applications"] == {}

    with Server(model.path, "--address", head.address, env=head.env) as elsewhere:
        assert elsewhere.process.wait(120) == 1
        assert f"already listens on {server.url.removeprefix('http://')}" in elsewhere.output
