"""Three stages and two shards where `mbind` is denied, and with no CUDA IPC, as in containers and on WSL2."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import ktray
from tests.support import deny_mbind
from tests.support.devices import CPU_AND_GPU, numa_layout
from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.server import KTRAY, Server, complete, pinned_cpus, wait_until
from tests.support.tiny import tiny_model

FORM = "gguf-f16"


@pytest.fixture(scope="module")
def model():
    return tiny_model("deepseek_v3", FORM)


@pytest.fixture(scope="module", params=CPU_AND_GPU)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def server(model, device):
    options = ["--device", device, "--stages", 3, "--numa-nodes", numa_layout(2), "--micro-batches", 2]
    options += ["--kv-tokens", 160, "--chunk-size", 16, "--max-batch-size", 3, "--gpu-expert-cache", "25%"]
    with Server(model.path, *options, command=(sys.executable, deny_mbind.__file__, *KTRAY)) as server:
        yield server.wait_until_ready()


def test_concurrent_requests_match_transformers_through_preemption(server, model, device):
    requests = greedy_requests(model, [5, 40, 17, 1, 33, 9], 100)
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(partial(complete, server.client), requests))
    for request, tokens in zip(requests, answers, strict=True):
        assert_greedy(model, request, tokens, tolerance(device, FORM))
    server.wait_until_idle()
    assert server.stats()["preemptions"] > 0


def test_only_stages_hold_tensors_so_none_can_be_shared_by_cuda_ipc(server):
    stages = server.processes("StageActor")
    with_torch = [p for p in server.processes() if "libtorch" in Path(f"/proc/{p.pid}/maps").read_text()]
    assert len(stages) == 3
    assert set(with_torch) == set(stages)


def test_the_source_never_asks_for_cuda_ipc():
    package = Path(ktray.__file__).parent
    sources = [*package.rglob("*.py"), *(Path(__file__).parents[2] / "kernels").rglob("*.*")]
    ipc = re.compile(r"cu(da)?Ipc|ShareableHandle|_share_cuda_|ipc_handle|multiprocessing|tensor_transport")
    assert len(sources) > 50
    assert [source.name for source in sources if ipc.search(source.read_text())] == []


def test_each_shard_is_pinned_to_its_node(server):
    if "other deployments have" in server.output:
        pytest.skip("another server runs on this machine")
    pinned = map(pinned_cpus, server.processes("ShardActor"))
    assert sorted(map(sorted, pinned)) == sorted([int(cpu)] for cpu in numa_layout(2).split(";"))


def test_bench_measures_the_server(server):
    options = ["--prefill", "32", "--concurrency", "1,2", "--tokens", "48", "--repeats", "1", "--json"]
    report = json.loads(subprocess.check_output([*KTRAY, "bench", server.url, *options]))
    assert len(report["prefill"]) == 1
    assert len(report["decode"]) == 2


@pytest.mark.slow
def test_a_dead_shard_is_replaced_while_no_request_runs(server, model, device):
    (request,) = greedy_requests(model, [5], 8)
    server.processes("ShardActor")[0].kill()
    wait_until(lambda: "Recovered" in server.output, 400)
    assert re.search(r"Recovering: expert shard \d died", server.output)
    assert_greedy(model, request, complete(server.client, request), tolerance(device, FORM))
