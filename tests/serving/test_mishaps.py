"""What an operator's machine does to `ktray serve`: full disks, cleaners, service managers and stray variables."""

import configparser
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest

from ktray.cluster.environment import enter_embedded_environment
from tests.support.ray_cluster import BIN, ROOT, application, started_cluster
from tests.support.server import KTRAY, Server, complete, get_json, is_gone, is_healthy, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model

UNIT = ROOT / "configs/ktray.service"
# Prints how each port that is open beyond loopback answers a call without a token. It runs in the server's network.
KNOCK = """
import grpc, psutil
for each in psutil.net_connections():
    if each.status == "LISTEN" and each.laddr.ip in ("::", "0.0.0.0"):
        call = grpc.insecure_channel(f"127.0.0.1:{each.laddr.port}").unary_unary("/ray.serve.ASGIService/HandleRequest")
        print(call.future(b"", timeout=60).code().name)
"""


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3", "gguf-quant")


@pytest.fixture(scope="module")
def requests(model):
    return varied_requests(model, 2, 20, 1500)


def in_shell(script, *namespaces):
    """A command in which `script` runs `ktray` as "$@"."""
    if namespaces and (not shutil.which("unshare") or subprocess.run(["unshare", *namespaces, "true"]).returncode):
        pytest.skip("needs namespaces")
    return (*(("unshare", *namespaces) if namespaces else ()), "bash", "-c", script, "bash", *KTRAY)


def survives_a_killed_shard(server, requests, mishap):
    expected, streams = Streams(server, requests).result(), Streams(server, requests).in_decode()
    mishap()
    for request in varied_requests(tiny_model("qwen3", "gguf-quant"), 20, 5, 1):  # each is a line in the log
        complete(server.client, request)
    server.processes("ShardActor")[0].kill()
    assert streams.result() == Streams(server, requests).result() == expected
    assert server.metric("actor_restarts_total") == 1


@pytest.mark.slow
def test_a_closed_log_pipe_loses_only_lines(model, requests):
    with Server(model.path, "--device", "cpu", command=in_shell('exec "$@" &> >(exec cat)')) as server:
        (reader,) = [process for process in server.wait_until_ready().processes() if process.name() == "cat"]
        survives_a_killed_shard(server, requests, reader.kill)
        server.process.terminate()
        assert server.process.wait(100) == 0


@pytest.mark.slow
def test_a_full_disk_loses_only_lines_even_if_it_also_holds_rays_logs(model, requests):
    command = in_shell('mount -t tmpfs -o size=64m disk "$TMPDIR" && exec "$@" &>> "$TMPDIR/log"', "-rm")
    with Server(model.path, "--device", "cpu", command=command) as server:
        wait_until(lambda: is_healthy(server.url), 500)
        disk = Path(f"/proc/{server.process.pid}/root{server.scratch}")

        def fill():
            with pytest.raises(OSError, match="No space left"):
                (disk / "filler").write_bytes(bytes(64 << 20))

        survives_a_killed_shard(server, requests, fill)
        (disk / "filler").unlink()
        server.client.completions.create(model="any", prompt=[1], max_tokens=1, extra_headers={"x-request-id": "later"})
        wait_until(lambda: "x_request_id=later" in (disk / "log").read_text())


@pytest.mark.slow
def test_after_a_cleaner_has_removed_the_temp_folder_actors_and_the_engine_are_still_replaced(model, requests):
    with Server(model.path, "--device", "cpu") as server:
        (home,) = server.wait_until_ready().scratch.iterdir()
        survives_a_killed_shard(server, requests, lambda: shutil.rmtree(home))
        assert (home / "ray_bootstrap_config.yaml").exists()  # which keeps Ray from calling cloud-metadata addresses
        streams = Streams(server, requests).in_decode()
        server.processes("ServeReplica:ktray:Engine")[0].kill()
        assert [*map(len, streams.result())] == [1500, 1500]
        server.process.terminate()
        assert (server.process.wait(100), home.exists()) == (0, False)


@pytest.mark.slow
def test_on_a_cluster_of_the_users_own_a_shard_is_also_replaced_after_a_cleaner(model, requests):
    with started_cluster([{"num_cpus": 2}]) as cluster:
        cluster.deploy(application(model=str(model.path)))
        survives_a_killed_shard(cluster, requests, lambda: shutil.rmtree(cluster.home / "ray"))


@pytest.mark.slow
def test_health_is_503_while_a_recovery_makes_no_progress(model, requests):
    """The shard's successor is stopped as soon as it appears."""
    with Server(model.path, "--device", "cpu", "--hang-timeout", 5) as server:
        (shard,) = server.wait_until_ready().processes("ShardActor")
        streams = Streams(server, requests).in_decode()
        before = {*server.processes()}
        shard.kill()
        (successor,) = wait_until(lambda: {*server.processes()} - before)
        successor.suspend()
        wait_until(lambda: get_json(f"{server.url}/health")[0] == 503, 60)
        assert "has been recovering for" in server.health()["error"]["message"]
        successor.resume()
        assert [*map(len, streams.result())] == [1500, 1500]
        assert is_healthy(server.url)


def unit_settings():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(UNIT)
    return unit["Service"]


class Service(Server):
    """Runs the unit's own command line, with another model and port."""

    def arguments(self, model, port, options):
        _, command, _, *own_options = shlex.split(unit_settings()["ExecStart"])
        return [command, model, *own_options, "--port", port, *options]

    def stop(self, kill_mode):
        """As systemd begins to stop it. Returns all of its processes."""
        others = self.processes()
        self.process.terminate()
        for process in others if kill_mode == "control-group" else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        return others


def test_the_unit_file_is_valid_and_leaves_time_to_drain(tmp_path):
    settings, words = unit_settings(), shlex.split(unit_settings()["ExecStart"])
    assert int(settings["TimeoutStopSec"]) >= float(words[words.index("--drain-timeout") + 1]) + 40
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    (unit := tmp_path / UNIT.name).write_text(UNIT.read_text().replace("/opt/ktray/bin", str(BIN)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if UNIT.name in line]) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("kill_mode", [unit_settings()["KillMode"], "control-group"])
def test_stopping_the_service_drains_it_also_if_every_process_gets_the_signal(model, requests, kill_mode):
    """The manager is stopped meanwhile, so that the streams cannot end too soon."""
    with Service(model.path, "--device", "cpu", "--hang-timeout", 300) as server:
        (manager,) = server.wait_until_ready().processes("KVCacheManager")
        streams = Streams(server, requests).in_decode()
        manager.suspend()
        processes = server.stop(kill_mode)
        wait_until(lambda: "for running requests" in server.output)
        assert server.health()["status"] == "draining"
        manager.resume()
        assert [*map(len, streams.result())] == [1500, 1500]
        assert server.process.wait(30) == 0
        assert all(map(is_gone, processes))


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "signals"), [(2, 1), (120, 2)], ids=["timeout", "second signal"])
def test_streams_that_a_stop_cannot_wait_for_end_with_an_error_event(model, requests, seconds, signals):
    with Service(model.path, "--device", "cpu", "--hang-timeout", 300, "--drain-timeout", seconds) as server:
        (manager,) = server.wait_until_ready().processes("KVCacheManager")
        streams = Streams(server, requests).in_decode()
        manager.suspend()
        server.stop("control-group")
        if signals == 2:
            wait_until(lambda: "for running requests" in server.output)
            server.stop("control-group")
        with pytest.raises(openai.APIError, match="shutting down, and could not finish this answer"):
            streams.result()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.output


def test_the_embedded_ray_inherits_only_harmless_variables(tmp_path, monkeypatch):
    risky = {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "known", "RAY_REDIS_ADDRESS": "127.0.0.1:1"}
    harmless = {"RAY_worker_niceness": "5", "RAY_worker_register_timeout_seconds": "600", "HF_TOKEN": "mine"}
    monkeypatch.setattr(os, "environ", risky | harmless | {"RAY_USAGE_STATS_ENABLED": "0"})
    assert enter_embedded_environment(tmp_path) == sorted(risky)
    assert {name: os.environ[name] for name in risky if name in os.environ} == {"RAY_AUTH_MODE": "token"}
    assert harmless.items() <= os.environ.items()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ip") or not shutil.which("nsenter"), reason="needs ip and nsenter")
def test_inherited_variables_open_no_port_to_callers_without_the_token(model):
    """In a network namespace of its own, which has nothing but loopback."""
    env = {
        "RAY_AUTH_MODE": "disabled",
        "RAY_SERVE_ENABLE_DIRECT_INGRESS": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    with Server(model.path, command=in_shell('ip link set lo up && exec "$@"', "-rn"), env=env) as server:
        assert "Ignoring RAY_AUTH_MODE" in server.wait_until_ready().output
        inside = ["nsenter", "--target", str(server.process.pid), "--user", "--net", "--preserve-credentials"]
        answers = subprocess.run([*inside, sys.executable, "-c", KNOCK], check=True, capture_output=True, text=True)
    assert answers.stdout.split() == ["UNAUTHENTICATED"] * 2  # the router and the engine
