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
from ktray.planner.hardware import Hardware
from tests.planner.machines import CORE_I9_13900K, GB10_GPU, RTX_3090, TESLA_P40, Cpus, Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for name in ("CUDA_HOME", "CUDA_PATH", "CXX", "KTRAY_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def root(machine):
    """Its /bin is all of PATH."""
    return machine.root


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


def test_errors_are_printed_with_their_remedies_and_fail_the_command(machine, monkeypatch):
    monkeypatch.setenv("KTRAY_CPU_ISA", "[avx9]")
    machine.add_nvidia(RTX_3090)
    result = run_doctor()
    assert (result.returncode, result.stderr) == (1, "")
    text = " ".join(result.stdout.split())
    for expected in ("'[avx9]'", "Unset KTRAY_CPU_ISA", "ok GPU 0 NVIDIA GeForce RTX 3090"):
        assert expected in text


def test_a_quota_and_unequal_nodes_are_named(machine):
    machine.with_cpus(Cpus(cores=[(i, i + 4) for i in range(4)], nodes=["0-1,4-5", "2-3,6-7"]), allowed=range(7))
    machine.write({"sys/devices/system/node/node1/meminfo": f"Node 1 MemTotal: {16 << 20} kB"})
    hardware = machine.in_cgroup("/", {"/": {"cpu.max": "200000 100000"}}).probe()
    cores, numa = host.check_cores(hardware, machine.root), host.check_numa(hardware)
    assert cores.found == "7 of 8 CPUs allowed, on 4 cores; a quota of 2"
    assert numa.found.startswith("CPUs 0-1,4-5 with 128.0 GiB; CPUs 2-3,6 with 16.0 GiB")
    assert "--cpus" in cores.remedy
    assert "--numa-nodes '0-1,4-5'" in numa.remedy


def test_performance_cores_are_named(machine):
    found = host.check_cores(machine.with_cpus(CORE_I9_13900K).probe(), machine.root).found
    assert found == "32 of 32 CPUs allowed, on 24 cores, the fastest with CPUs 0-15; no quota"


@pytest.mark.parametrize(("cores", "bandwidth", "status"), [(2, 15e9, "ok"), (16, 15e9, "warning"), (16, 80e9, "ok")])
def test_slow_memory_is_blamed_only_where_enough_cores_read_it(cores, bandwidth, status):
    assert host.check_bandwidth(Hardware((tuple(range(cores)),), 1 << 36), bandwidth).status == status


def test_measuring_several_nodes_leaves_the_callers_affinity_alone():
    allowed = os.sched_getaffinity(0)
    assert measure_bandwidth([[min(allowed)], [max(allowed)]], 100 << 20, seconds=0) > 1e7
    assert os.sched_getaffinity(0) == allowed


def test_missing_shared_memory_has_a_remedy(root):
    (root / "dev/shm").rmdir()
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
def test_wsl_is_known_by_its_kernel(machine, root, release, remedy):
    machine.write({"proc/sys/kernel/osrelease": release})
    assert remedy in str(host.check_wsl(Hardware(((0,),), 1 << 36), root).remedy)


def test_each_card_and_the_driver_are_judged(machine):
    findings = check_gpus(machine.add_nvidia(RTX_3090, RTX_3090 | {"memory.free": 4096}, TESLA_P40).probe())
    assert [finding.status for finding in findings] == ["ok", "warning", "warning", "ok"]
    assert findings[1].found == "NVIDIA GeForce RTX 3090, compute capability 8.6, 4.0 GiB of 24.0 GiB free"
    assert findings[2].found.startswith("Tesla P40 cannot be used: it has compute capability 6.1")
    assert findings[2].remedy == "ktray leaves it out."


@pytest.mark.parametrize(("cuda", "status"), [(12080, "warning"), (13000, "ok")])
def test_an_old_driver_is_a_problem_unless_it_has_forward_compatibility(machine, cuda, status):
    machine.add_nvidia(RTX_3090 | {"driver_version": "570.86.15"}).add_cuda("GPU-0", version=cuda)
    card, driver = check_gpus(machine.probe())
    assert (card.status, driver.status) == (status, status)
    assert driver.found.startswith("570.86.15")


def test_unified_memory_is_named(machine):
    card, _ = check_gpus(machine.add_nvidia(GB10_GPU).add_cuda("GPU-0", integrated=1).probe())
    assert (card.status, "unified memory" in card.found) == ("ok", True)


@pytest.mark.parametrize(("visible", "statuses"), [("1", ["ok", "ok"]), ("", ["warning"]), ("7", ["warning", "ok"])])
def test_a_hidden_card_is_not_judged(machine, monkeypatch, visible, statuses):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [finding.status for finding in check_gpus(machine.add_nvidia(TESLA_P40, RTX_3090).probe())] == statuses


def test_another_vendors_card_is_said_to_be_unusable(machine):
    (finding,) = check_gpus(machine.add_pci("0000:03:00.0", "0x1002", driver="amdgpu").probe())
    assert finding.found == "the AMD GPU at 0000:03:00.0 cannot be used: ktray runs only on NVIDIA GPUs"
    assert (finding.status, finding.remedy) == ("warning", "Without a usable GPU, everything runs on the CPU.")


@pytest.mark.gpu
def test_a_working_gpu_host_has_no_error():
    result = run_doctor()
    assert result.returncode == 0, result.stdout + result.stderr
    assert "GPU 0" in result.stdout
