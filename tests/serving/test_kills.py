"""Each kind of actor is killed or stopped, in prefill and in decode, with eight streams open."""

import signal

import pytest

from tests.support.devices import CPU_AND_GPU, numa_layout
from tests.support.server import Server, is_gone, wait_until
from tests.support.streams import Streams, varied_requests
from tests.support.tiny import decisive_model, tiny_model

pytestmark = pytest.mark.slow

# By what Ray calls the process, and what /metrics calls the actor.
ACTORS = {"StageActor": "stage", "ShardActor": "expert shard", "KVCacheManager": "the KV", "NodeActor": "agent"}
SHAPES = {"prefill": (900, 20), "decode": (20, 500)}


@pytest.fixture(scope="module", params=CPU_AND_GPU)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def model(device):
    return tiny_model("qwen3", "gguf-quant") if device == "cpu" else decisive_model()


@pytest.fixture(scope="module")
def server(device, model, tmp_path_factory):
    options = ["--device", device, "--stages", 2, "--numa-nodes", numa_layout(2), "--hang-timeout", 5]
    options += ["--chunk-size", 16, "--cache-dir", tmp_path_factory.mktemp("cache")]
    options += ["--gpu-expert-cache", "25%", "--kv-tokens", "16k"] * (device == "cuda")
    with Server(model.path, *options) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module", params=SHAPES)
def phase(request, server, model):
    requests = varied_requests(model, 8, *SHAPES[request.param])
    return lambda: getattr(Streams(server, requests), f"in_{request.param}")(), Streams(server, requests).result()


def restarts(server):
    return {s.labels["actor"]: s.value for s in server.samples() if s.name == "ktray:actor_restarts_total"}


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("title", ACTORS)
def test_only_that_actor_is_replaced_and_no_token_is_lost_or_repeated(server, phase, title, how):
    (start, expected), before = phase, restarts(server)
    victim = server.processes(title)[0]
    streams = start()
    victim.send_signal(how)
    assert streams.result() == expected
    wait_until(lambda: restarts(server) != before and server.health()["status"] == "ok")
    (name,) = [name for name, count in restarts(server).items() if count != before.get(name)]
    assert name.startswith(ACTORS[title])
    assert is_gone(victim)
    server.wait_until_idle()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_streams_go_on_without_the_disk_cache(server, phase, how):
    (start, expected), (victim,) = phase, wait_until(lambda: server.processes("DiskActor"))
    streams = start()
    victim.send_signal(how)
    assert streams.result() == expected
    if how == signal.SIGSTOP:
        victim.resume()
    server.wait_until_saved()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_streams_outlive_the_engine_itself(server, phase, how):
    (start, expected), before = phase, server.metric("resumed_requests_total")
    old = [*server.processes("ServeReplica:ktray:Engine"), *server.processes("StageActor")]
    streams = start()
    old[0].send_signal(how)
    assert streams.result() == expected
    assert server.metric("resumed_requests_total") > before
    wait_until(lambda: all(map(is_gone, old)))
    server.wait_until_idle()
