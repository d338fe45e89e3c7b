"""What `ktray plan` promises, against the peaks of a real server while it loads and with its KV pool full."""

import contextlib
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest

from ktray.cli.bench.synthetic import write_synthetic
from tests.support.devices import numa_layout
from tests.support.server import KTRAY, Server

pytestmark = pytest.mark.slow


def host_bytes(server):
    """Proportional set sizes, so that what processes share is counted once."""
    total = 0
    for process in [psutil.Process(server.process.pid), *server.processes()]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def gpu_bytes(server):
    """Torch gives no memory back, so the present figure is the peak."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    used = dict(map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    return sum(used[stage.pid] << 20 for stage in server.processes("StageActor"))


def fill_the_pool(server, planned):
    clients = planned["max_batch_size"]
    length = planned["kv_tokens"] // clients - 16

    def ask(seed):
        prompt = random.Random(seed).choices(range(50_000), k=length)
        server.client.completions.create(model="any", prompt=prompt, max_tokens=16)

    server.wait_until_ready()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(ask, range(clients)))


@pytest.mark.parametrize(
    ("device", "shape", "layers", "shards", "stages"),
    [
        ("cpu", "qwen3-30b", 8, 1, 1),
        ("cpu", "qwen3-30b", 8, 2, 2),
        ("cpu", "deepseek-v3", 3, 2, 2),
        pytest.param("cuda", "qwen3-30b", 24, 1, 1, marks=pytest.mark.gpu),
        pytest.param("cuda", "deepseek-v3", 3, 2, 2, marks=pytest.mark.gpu),
    ],
)
def test_planned_memory_is_within_a_tenth_of_the_peak(tmp_path, record_property, device, shape, layers, shards, stages):
    path = tmp_path / "model.gguf"
    write_synthetic(path, shape, layers)
    options = ["--device", device, "--stages", str(stages), "--numa-nodes", numa_layout(shards), "--kv-tokens", "1k"]
    options += ["--gpu-expert-cache", "10%"] if device == "cuda" else []
    try:
        planned = json.loads(subprocess.check_output([*KTRAY, "plan", path, *options, "--json"]))
        with Server(path, *options) as server, ThreadPoolExecutor(1) as pool:
            work, peak = pool.submit(fill_the_pool, server, planned), 0
            while wait([work], timeout=0.5).not_done:
                peak = max(peak, host_bytes(server))
            work.result()
            figures = {"host": (planned["host"]["used"], max(peak, host_bytes(server)))}
            record_property("host, planned and measured", figures["host"])
            if device == "cuda":
                figures["gpu"] = (planned["gpus"][0]["used"], gpu_bytes(server))
                record_property("GPU, planned and measured", figures["gpu"])
    finally:
        path.unlink()
    for promised, measured in figures.values():
        assert promised == pytest.approx(measured, rel=0.1)
    fixed = planned["host"]["used"] - planned["host"]["experts"]
    assert figures["host"][1] <= 1.1 * planned["host"]["experts"] + fixed
