"""How `ktray serve` starts, refuses and ends."""

import os
import re
import shutil
import signal
import socket

import openai
import pytest

from tests.support.granite import GRANITE, granite_folder
from tests.support.server import KTRAY, Server, is_gone, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import tiny_model


@pytest.fixture
def path():
    return tiny_model("granite", "gguf-quant").path


def assert_refused(server, cause):
    assert server.process.wait(300) == 1
    assert "Traceback" not in server.output
    (message,) = [line for line in server.output.splitlines() if line.startswith("ktray: ")]
    assert re.search(cause, message)
    assert not any(server.scratch.iterdir())


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


@pytest.mark.parametrize(
    ("stop", "status"),
    [
        pytest.param(press_ctrl_c, 0, id="ctrl-c", marks=pytest.mark.slow),
        pytest.param(lambda process: process.terminate(), 0, id="sigterm"),
        pytest.param(lambda process: process.kill(), -signal.SIGKILL, id="sigkill", marks=pytest.mark.slow),
    ],
)
def test_stopping_leaves_no_process_no_shared_memory_and_no_file(path, stop, status):
    with Server(path, "--device", "cpu") as server:
        processes = server.wait_until_ready().processes()
        shared = {m.path for process in processes for m in process.memory_maps() if m.path.startswith("/dev/shm/")}
        stop(server.process)
        assert server.process.wait(120) == status
        if status:
            wait_until(lambda: all(map(is_gone, processes)) and not any(server.scratch.iterdir()))
        assert len(processes) > 8
        assert all(map(is_gone, processes))
        assert not any(map(os.path.exists, shared))
        assert not any(server.scratch.iterdir())
        assert "Traceback" not in server.output


@pytest.mark.slow
@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_lets_running_streams_finish_unless_it_is_pressed_again(path, presses):
    """The manager is stopped meanwhile, so that they cannot end too soon."""
    requests = varied_requests(tiny_model("granite", "gguf-quant"), 2, 5, 2000)
    with Server(path, "--device", "cpu", "--hang-timeout", 300) as server:
        (manager,) = server.wait_until_ready().processes("KVCacheManager")
        streams = Streams(server, requests).in_decode()
        manager.suspend()
        press_ctrl_c(server.process)
        wait_until(lambda: "for running requests" in server.output)
        assert server.health()["status"] == "draining"
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.client.completions.create(model="any", prompt=[1])
        if presses == 1:
            manager.resume()
            assert [*map(len, streams.result())] == [2000, 2000]
        else:
            press_ctrl_c(server.process)
        assert server.process.wait(100) == 0
        assert "Traceback" not in server.output


@pytest.mark.slow
def test_under_nohup_the_server_outlives_its_terminal(path):
    with Server(path, "--device", "cpu", command=("nohup", *KTRAY)) as server:
        os.killpg(server.wait_until_ready().process.pid, signal.SIGHUP)
        assert server.client.completions.create(model="any", prompt=[1], max_tokens=200, temperature=0).usage
        assert server.process.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("actor", "name"),
    [("StageActor", "stage 0"), ("ShardActor", "expert shard 0"), ("KVCacheManager", "the KV-cache manager")],
)
def test_an_actor_that_dies_at_start_up_ends_the_command(path, actor, name):
    with Server(path, "--device", "cpu") as server:
        (victim,) = wait_until(lambda: server.processes(actor), 300)
        victim.kill()
        assert_refused(server, f"{name} died")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--stages", "0"], "stages cannot be 0"),
        (["--stages", "9"], "more than the model's 3 layers"),
        (["--context-length", "64", "--kv-tokens", "32"], "does not fit a pool"),
    ],
)
def test_impossible_options_are_refused(path, options, cause):
    with Server(path, *options) as server:
        assert_refused(server, cause)


def test_a_truncated_model_is_refused(path, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:100_000])
    with Server(tmp_path / "cut.gguf") as server:
        assert_refused(server, "cut.gguf is truncated")


def test_a_port_in_use_is_refused(path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        Server(path, "--port", taken.getsockname()[1]) as server,
    ):
        assert_refused(server, "Address already in use")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_model_on_disk_is_served_without_any_connection_beyond_loopback(tmp_path):
    granite_folder()
    trace = tmp_path / "trace"
    strace = [
        "strace",
        "-fqq",
        "--seccomp-bpf",
        "-I1",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg",
        "-o",
        trace,
    ]
    with Server(GRANITE, command=(*strace, *KTRAY)) as server:
        server.wait_until_ready().client.completions.create(model=GRANITE, prompt="Hello", max_tokens=4)
        server.processes()[0].terminate()
        server.process.wait(120)
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert addresses
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
