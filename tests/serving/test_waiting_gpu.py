"""A decode kernel spins until its shard answers. It must stop if none will. Nothing else may be using the card."""

import subprocess
import time

import pytest

from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.server import Server, wait_until
from tests.support.streams import Streams
from tests.support.tiny import tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

HANG_SECONDS = 15


@pytest.fixture(scope="module")
def server():
    options = ["--device", "cuda", "--gpu-expert-cache", 0, "--no-expert-streaming", "--kv-tokens", "16k"]
    with Server(tiny_model("qwen3", "safetensors").path, *options, "--hang-timeout", HANG_SECONDS) as server:
        yield server.wait_until_ready()


def busy_percent():
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return max(map(int, subprocess.check_output(query, text=True).split()))


# A stopped manager holds up the recovery, so that the card's rest can be seen. The engine ends the kernel's wait before
# that would run out; a stopped engine cannot, and is resumed before it would count as hung.
@pytest.mark.parametrize(
    ("stopped", "seconds"), [("KVCacheManager", HANG_SECONDS / 2), ("ServeReplica:ktray:Engine", 1.5 * HANG_SECONDS)]
)
def test_a_dead_shard_leaves_the_card_idle_and_the_streams_go_on(server, record_property, stopped, seconds):
    model = tiny_model("qwen3", "safetensors")
    requests = greedy_requests(model, range(20, 28), 1000)
    (shard,), (bystander,) = server.processes("ShardActor"), server.processes(stopped)
    stages = server.processes("StageActor")
    streams = Streams(server, requests).in_decode()
    shard.suspend()
    wait_until(lambda: busy_percent() == 100)
    bystander.suspend()
    try:
        shard.kill()
        killed_at = time.monotonic()
        wait_until(lambda: busy_percent() == 0, seconds)
        record_property("seconds until idle", time.monotonic() - killed_at)
    finally:
        bystander.resume()
    for request, tokens in zip(requests, streams.result(), strict=True):
        assert_greedy(model, request, tokens, tolerance("cuda", "safetensors"))
    assert server.processes("StageActor") == stages
    server.wait_until_idle()
    wait_until(lambda: busy_percent() == 0)
