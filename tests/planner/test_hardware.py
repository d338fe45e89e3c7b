import os
from dataclasses import replace

import pytest

from ktray.planner.hardware import probe_gpus, probe_hardware


def test_topology_is_cut_to_the_allowed_cpus_and_the_cgroup(tmp_path, monkeypatch):
    files = {
        "devices/system/node/node0/cpulist": "0-1,4-5\n",
        "devices/system/node/node1/cpulist": "2-3,6-7\n",
        "devices/system/node/node2/cpulist": "\n",
        "fs/cgroup/cpu.max": "250000 100000\n",
        "fs/cgroup/memory.max": "1048576\n",
    } | {f"devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}\n" for i in range(8)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 7})
    hardware = probe_hardware(tmp_path)
    assert hardware.numa_nodes == ((0, 4), (2, 7))
    assert (hardware.second_threads, hardware.cpu_quota, hardware.memory_bytes) == ({4}, 2, 1 << 20)
    assert not hardware.owns_cpus
    assert replace(hardware, taken_cpus=frozenset({0, 3})).free_cpus == {2}
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4})
    assert probe_hardware(tmp_path).owns_cpus


def test_a_machine_without_sysfs_is_one_node(tmp_path):
    assert probe_hardware(tmp_path).numa_nodes == (tuple(sorted(os.sched_getaffinity(0))),)


@pytest.mark.parametrize(("visible", "uuids"), [(None, "ab"), ("1,0", "ab"), ("GPU-b", "b"), ("", ""), ("-1", "")])
def test_gpus_follow_cuda_visible_devices(tmp_path, monkeypatch, visible, uuids):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '0, GPU-a, 24000, 8.6, RTX 3090'\necho '1, GPU-b, 100, 8.9, RTX 4090'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in probe_gpus()] == [f"GPU-{letter}" for letter in uuids]
