"""`ktray plan`, on sparse files with the headers of full-size models."""

import codecs
import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ktray.cli.main import app
from ktray.errors import PlanError
from ktray.planner.hardware_file import read_hardware
from tests.support.sparse import write_sparse

HARDWARE = Path(__file__).parents[2] / "configs/hardware"
ONE_GPU = HARDWARE / "rtx3090-256gb.yaml"
CPU_NODES = HARDWARE / "rtx3090-64gb-and-cpu-nodes.yaml"
GIB = 1 << 30
TWO_CARDS = "cores: 8\nmemory: 8G\ngpus:\n  - name: A\n    memory: 24G\n  - name: B\n    memory: 24G\n"


@pytest.fixture(scope="module")
def r1(tmp_path_factory):
    return write_sparse(tmp_path_factory.mktemp("r1"), "R1-UD-Q2_K_XL")


def run(model, hardware, *options):
    return CliRunner().invoke(app, ["plan", str(model), "--hardware", str(hardware), *options])


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


def test_every_byte_of_the_files_is_placed_once(r1):
    planned = report(r1, HARDWARE / "3x-rtx3090-384gb.yaml")
    assert [layer for gpu in planned["gpus"] for layer in gpu["layers"]] == [*range(61)]
    placed = sum(row["weights"] + row["experts"] for row in planned["gpus"] + planned["numa_nodes"])
    assert placed == pytest.approx(sum(file.stat().st_size for file in r1.parent.iterdir()), rel=1e-3)
    assert sum(gpu["kv"] for gpu in planned["gpus"]) == 32768 * 61 * (512 + 64) * 2


def test_unequal_gpus_are_filled_to_the_same_degree(r1):
    planned = report(r1, HARDWARE / "unequal-gpus-192gb.yaml", "--experts-from-disk")
    large, small = planned["gpus"]
    assert len(large["layers"]) > 1.9 * len(small["layers"])
    assert large["used"] / large["capacity"] == pytest.approx(small["used"] / small["capacity"], abs=0.05)
    assert "read from disk" in planned["notes"][0]


@pytest.mark.parametrize(
    ("hardware", "options", "short", "option"),
    [
        ("unequal-gpus-192gb.yaml", [], "the host", "--experts-from-disk"),
        ("rtx3090-256gb.yaml", ["--kv-tokens", "512k"], "GPU 0", "--kv-tokens"),
    ],
)
def test_a_refusal_says_by_how_much_and_its_advice_works(r1, hardware, options, short, option):
    refused = run(r1, HARDWARE / hardware, *options, "--json")
    planned = json.loads(refused.stdout)
    lacking = -min(row["left"] for row in [*planned["gpus"], planned["host"]])
    assert f"{short} is {lacking / GIB:.1f} GiB short" in str(refused.exception)
    advice = shlex.split(str(refused.exception).partition("it fits with ")[2])
    assert advice[0] == option
    assert run(r1, HARDWARE / hardware, *options, *advice).exit_code == 0


def test_spare_gpu_memory_is_offered_before_the_disk(r1, tmp_path):
    (hardware := tmp_path / "pc.yaml").write_text("cores: 32\nmemory: 192G\ngpus: [{memory: 24G, count: 4}]")
    way_out = report(r1, hardware)["way_out"]
    assert [*way_out] == ["gpu_expert_layers"]
    planned = report(r1, hardware, "--gpu-expert-layers", way_out["gpu_expert_layers"])
    assert (planned["fits"], planned["kv_tokens"]) == (True, 32768)
    assert planned["host"]["left"] + planned["host"]["cache"] > 9 * GIB


def test_an_override_that_serving_would_refuse_is_refused(r1):
    assert "--chat-template nope.jinja is neither" in str(run(r1, ONE_GPU, "--chat-template", "nope.jinja").exception)


def test_a_stretched_context_that_the_pool_cuts_short_gets_a_note(r1):
    assert "--context-length 65536" in report(r1, ONE_GPU, "--rope-scaling", "yarn:16")["notes"][0]


def test_the_table_shows_each_place_and_a_speed(r1):
    lines = run(r1, ONE_GPU, "--context-length", "128k", "--port", "1").stdout.splitlines()
    (gpu,) = [line.split() for line in lines if line.strip().startswith("GPU 0")]
    assert (gpu[2], gpu[6]) == ("0-60", f"{131072 * 61 * 576 * 2 / GIB:.2f}")
    assert any("NUMA node 0" in line and "3-60" in line for line in lines)
    assert any("tok/s" in line for line in lines)


def test_experts_on_a_gpu_leave_the_host_and_raise_the_estimate(r1):
    before, after = report(r1, ONE_GPU), report(r1, ONE_GPU, "--gpu-expert-layers", "3-4")
    assert after["gpus"][0]["experts"] == before["host"]["experts"] - after["host"]["experts"] > 0
    assert after["decode"]["tokens_per_second"] > before["decode"]["tokens_per_second"]


def test_a_cluster_is_shown_node_by_node_with_the_cost_of_its_network(r1):
    planned, text = report(r1, CPU_NODES), run(r1, CPU_NODES).stdout
    assert [host["node"] for host in planned["hosts"]] == ["gpu", "cpu-0", "cpu-1"]
    assert [stage["expert_node"] for stage in planned["stages"]] == ["gpu", "cpu-0", "cpu-1"]
    assert [layer for node in planned["numa_nodes"] for layer in node["layers"]] == [*range(3, 61)]
    for host in planned["hosts"]:
        (row,) = [line.split() for line in text.splitlines() if f"node {host['node']}, in all" in line]
        assert row[-1] == f"{host['left'] / GIB:.2f}"
    cost = planned["decode"]["remote_shard_ms"]
    assert f"remote stages 0.0, remote shards {cost:.1f})" in text
    assert f"adds about {cost:.1f} ms a token" in text


def test_nodes_of_a_hardware_file_get_their_own_names_and_gpus(tmp_path):
    node = "cores: 8, memory: 8G, gpus: [{memory: 8G, count: 2}]"
    nodes = f"[{{{node}, count: 2}}, {{{node}, role: stages}}, {{{node}, name: last}}]"
    (path := tmp_path / "lab.yaml").write_text(f"nodes: {nodes}\nnetwork: {{latency: 50 us, bandwidth: 8 Gb/s}}")
    cluster = read_hardware(path)
    assert [host.name for host in cluster] == ["node-0", "node-1", "node-2", "last"]
    assert [host.role for host in cluster] == ["any", "any", "stages", "any"]
    assert len({gpu.uuid for gpu in cluster.gpus}) == 8
    assert (cluster[3].network.round_trip, cluster[3].network.bandwidth) == pytest.approx((50e-6, 1e9))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("name: RTX 3090", "name: Tesla P40", "GPU 0 (Tesla P40) cannot be used: it is a Pascal card"),
        ("name: RTX 3090", "name: Radeon RX 7900 XTX", "cannot be used: it is made by AMD"),
        ("name: RTX 3090", "compute_capability: 7.5", "cannot be used: it has compute capability 7.5"),
        ("gpus:", "driver: 570.86.15\ngpus:", "cannot be used: the NVIDIA driver is version 570.86.15"),
    ],
)
def test_a_card_that_cannot_be_used_is_named_and_not_planned_for(r1, tmp_path, old, new, cause):
    (hardware := tmp_path / "pc.yaml").write_text(ONE_GPU.read_text().replace(old, new))
    text = run(r1, hardware).stdout
    assert "1 stage on the CPU" in text
    assert cause in text
    assert "Note: no GPU can be used, so the whole model runs on the CPU" in text


def test_anchors_and_harmless_repeats_are_read(tmp_path):
    cards = "gpus:\n  - &card {name: A, memory: 24G}\n  - {<<: *card, name: B}\n  - *card"
    (tmp_path / "pc.yaml").write_text(f"cores: 8\ncores: 8\nmemory: 8G\n{cards}")
    assert [gpu.name for gpu in read_hardware(tmp_path / "pc.yaml").gpus] == ["A", "B", "A"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_hardware_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = ONE_GPU.read_text().replace("\n", "\r\n").replace(" GiB", "GB")
    (tmp_path / "pc.yaml").write_bytes(codecs.encode(text, encoding))
    assert read_hardware(tmp_path / "pc.yaml") == read_hardware(ONE_GPU)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "must be a mapping"),
        ("cores: 8\nmemory: 256", "memory cannot be 256: it must be a size with a unit"),
        ("cores: 8\nmemroy: 8G", r"no key 'memroy' \(did you mean memory\?\)"),
        ("cores: 8\nmemory: 8G\ngpus:\n\t- memory: 8G", "line 4: YAML allows no tab here"),
        (TWO_CARDS.replace("  - name: B", "    name: B"), "line 6: the key `name` was already given at line 4; begin"),
        (TWO_CARDS.replace("  - name: B", "    name: A"), "line 6: the key `name` was already given at line 4; begin"),
        (TWO_CARDS + "gpus: [{memory: 8G}]", "line 8: the key `gpus` was already given at line 3; keep one"),
        ("cores: 8\nmemory: 8G\n'memory': 16G", "line 3: the key `memory` was already given at line 2"),
        ("nodes:\n  - cores: 8\n    memory: 8G\n    cores: 8\n    memory: 8G", "line 4: the key `cores`"),
        ("cores: 8\nmemory:\xa08G", "line 2 has a no-break space"),
        ("cores: 8\nmemory: 8G\ngpus: [{memory: 8G}]\ncount: 2", "no key 'count'.*indent it under gpus"),
        ("cores: 8\nmemory: 8G\ndriver: latest", "driver cannot be 'latest'.*580.65.06"),
        ("cores: 8\nmemory: 8G\ngpus: [{memory: 8G, compute_capability: 61}]", "compute_capability cannot be 61"),
        ("cores: 8\nmemory: 8G\ngpus: [{name: A}]", "the key gpus.0.memory is required"),
        ("cores: 9\nmemory: 8G\nnuma_nodes: 2", "9 cores do not divide among 2"),
        ("nodes: []", "nodes cannot be"),
        ("nodes: [{cores: 8, memory: 8G, role: gpu}]", "nodes.0.role cannot be 'gpu'.*'stages' or 'experts'"),
        ("cores: 8\nnodes: [{cores: 8, memory: 8G}]", "no key 'cores'.*only nodes and network at the top"),
        ("nodes: [{cores: 8, memory: 8G}]\nnetwork: {latency: 1}", "network.latency cannot be 1: .*0.2 ms"),
        ("nodes: [{cores: 8, memory: 8G}]\nnetwork: {bandwidth: 10G}", "25 Gbit/s"),
        ("nodes: [{cores: 8, memory: 8G, count: 2}, {cores: 8, memory: 8G, name: node-1}]", "two .* named 'node-1'"),
    ],
)
def test_a_bad_hardware_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "pc.yaml").write_text(text)
    with pytest.raises(PlanError, match=cause):
        read_hardware(tmp_path / "pc.yaml")
