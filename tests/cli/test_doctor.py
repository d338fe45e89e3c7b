"""`ktray doctor`, on made-up /sys trees and tools."""

import json
import os
import resource
import subprocess
import sys

import pytest

from ktray.cli.doctor import host
from ktray.cli.doctor.gpus import check_gpus
from ktray.experts.bandwidth import measure_bandwidth
from ktray.planner.hardware import Hardware, probe_hardware

RTX_3090 = {"name": "RTX 3090", "compute_cap": 8.6, "memory.total": 24576, "memory.free": 24000}
NVIDIA_SMI = """import sys
fields = sys.argv[1].partition("=")[2].split(",")
for index, card in enumerate({cards}):
    card |= dict(index=index, uuid=f"GPU-{{index}}", driver_version={driver!r})
    print(*(card[field] for field in fields), sep=", ")
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Its /bin is all of PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_HOME", "CUDA_PATH", "CXX", "KTRAY_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def add_tool(root, name, program):
    write(root, {name: f"#!{sys.executable} -S\n{program}"})
    (root / name).chmod(0o755)


def add_gpus(root, *cards, driver="580.65.06"):
    add_tool(root, "bin/nvidia-smi", NVIDIA_SMI.format(cards=cards, driver=driver))


def gpu_findings(root):
    return check_gpus(probe_hardware(root / "sys"), root)


def run_doctor(*arguments):
    return subprocess.run([sys.executable, "-m", "ktray", "doctor", *arguments], capture_output=True, text=True)


def test_a_machine_without_a_gpu_can_run(root, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = run_doctor("--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["can_run"]) == (0, True)
    assert 1e7 < report["memory_bandwidth"] < 1e13
    findings = {finding["topic"]: finding for finding in report["findings"]}
    assert findings.keys() >= {"instruction sets", "cores", "NUMA nodes", "shared memory", "GPUs", "torch", "NVRTC"}
    assert not findings.keys() & {"nvcc", "FlashInfer"}
    assert all(finding["remedy"] for finding in findings.values() if finding["status"] != "ok")


def test_errors_are_printed_with_their_remedies_and_fail_the_command(root, monkeypatch):
    monkeypatch.setenv("KTRAY_CPU_ISA", "[avx9]")
    add_gpus(root, RTX_3090)
    result = run_doctor()
    assert (result.returncode, result.stderr) == (1, "")
    text = " ".join(result.stdout.split())
    for expected in ("'[avx9]'", "Unset KTRAY_CPU_ISA", "ok GPU 0 RTX 3090"):
        assert expected in text


def test_a_quota_and_unequal_nodes_are_named(root, monkeypatch):
    system = "sys/devices/system"
    write(root, {f"{system}/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)})
    for node, (cpus, gibibytes) in enumerate([("0-1,4-5", 64), ("2-3,6-7", 16)]):
        write(root / system / f"node/node{node}", {"cpulist": cpus, "meminfo": f"MemTotal: {gibibytes << 20} kB"})
    write(root, {"sys/fs/cgroup/cpu.max": "200000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(7)))
    hardware = probe_hardware(root / "sys")
    cores, numa = host.check_cores(hardware, root), host.check_numa(hardware)
    assert cores.found == "7 of 8 CPUs allowed, on 4 cores; a quota of 2"
    assert numa.found.startswith("CPUs 0-1,4-5 with 64.0 GiB; CPUs 2-3,6 with 16.0 GiB")
    assert "--cpus" in cores.remedy
    assert "--numa-nodes '0-1,4-5'" in numa.remedy


@pytest.mark.parametrize(("cores", "bandwidth", "status"), [(2, 15e9, "ok"), (16, 15e9, "warning"), (16, 80e9, "ok")])
def test_slow_memory_is_blamed_only_where_enough_cores_read_it(cores, bandwidth, status):
    assert host.check_bandwidth(Hardware((tuple(range(cores)),), 1 << 36), bandwidth).status == status


def test_measuring_several_nodes_leaves_the_callers_affinity_alone():
    allowed = os.sched_getaffinity(0)
    assert measure_bandwidth([[min(allowed)], [max(allowed)]], 100 << 20, seconds=0) > 1e7
    assert os.sched_getaffinity(0) == allowed


def test_missing_shared_memory_has_a_remedy(root):
    assert "--shm-size" in host.check_shared_memory(root).remedy


def test_a_limit_on_locked_memory_is_shown():
    before = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, before[1]))
    try:
        finding = host.check_locked_memory(has_gpu=True)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, before)
    assert finding.found == "limited to 0.0 B"
    assert "ulimit -l" in finding.remedy


@pytest.mark.parametrize(
    ("release", "remedy"),
    [("6.8.0-45-generic", "None"), ("5.15.167.4-microsoft-standard-WSL2", ".wslconfig"), ("4.4.0-1-Microsoft", "WSL1")],
)
def test_wsl_is_known_by_its_kernel(root, release, remedy):
    write(root, {"proc/sys/kernel/osrelease": release})
    assert remedy in str(host.check_wsl(Hardware(((0,),), 1 << 36), root).remedy)


def test_each_card_and_the_driver_are_judged(root):
    add_gpus(root, RTX_3090, RTX_3090 | {"memory.free": 4096}, RTX_3090 | {"compute_cap": 7.5}, driver="550.54")
    findings = gpu_findings(root)
    assert [finding.status for finding in findings] == ["ok", "warning", "warning", "warning"]
    assert findings[1].found == "RTX 3090, compute capability 8.6, 4.0 GiB of 24.0 GiB free"
    assert "leaves this card out" in findings[2].remedy
    assert "580" in findings[3].remedy


@pytest.mark.parametrize(("visible", "statuses"), [("1", ["ok", "ok"]), ("", ["warning"]), ("7", ["warning"])])
def test_a_hidden_card_is_not_judged(root, monkeypatch, visible, statuses):
    add_gpus(root, RTX_3090 | {"compute_cap": 6.1}, RTX_3090 | {"compute_cap": 12.0})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [finding.status for finding in gpu_findings(root)] == statuses


def test_a_broken_driver_is_quoted(root):
    add_tool(root, "bin/nvidia-smi", "print('Driver/library version mismatch'); raise SystemExit(18)")
    (finding,) = gpu_findings(root)
    assert (finding.status, finding.found) == ("warning", "nvidia-smi failed: Driver/library version mismatch")


@pytest.mark.skipif(os.path.exists("/usr/lib/wsl/lib/nvidia-smi"), reason="nvidia-smi is found without PATH")
@pytest.mark.parametrize(("kind", "status"), [("0x030000", "warning"), ("0x040300", "ok")])
def test_a_card_without_a_driver_is_found_on_the_bus(root, kind, status):
    write(root / "sys/bus/pci/devices/0000:01:00.0", {"vendor": "0x10de", "class": kind})
    assert [finding.status for finding in gpu_findings(root)] == [status]


@pytest.mark.gpu
def test_a_working_gpu_host_has_no_error():
    result = run_doctor()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "GPU 0" in result.stdout
