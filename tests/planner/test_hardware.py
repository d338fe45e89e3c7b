"""A machine's CPUs and memory, and the limits of its control groups."""

import os
from dataclasses import replace

import pytest

from tests.planner import machines
from tests.planner.hosts import GIB

NO_LIMIT_V1 = 9223372036854771712


def test_topology_is_cut_to_the_allowed_cpus_and_the_cgroup(machine):
    cpus = machines.Cpus([(i, i + 4) for i in range(4)], nodes=["0-1,4-5", "2-3,6-7", ""])
    machine.in_cgroup("/", {"/": {"cpu.max": "250000 100000", "memory.max": 1 << 20}})
    hardware = machine.with_cpus(cpus, allowed={0, 2, 4, 7}).probe()
    assert hardware.numa_nodes == ((0, 4), (2, 7))
    assert (hardware.second_threads, hardware.cpu_quota, hardware.memory_bytes) == ({4}, 2, 1 << 20)
    assert not hardware.owns_cpus
    assert replace(hardware, taken_cpus=frozenset({0, 3})).free_cpus == {2}
    assert machine.with_cpus(cpus, allowed={0, 4}).probe().owns_cpus


def test_a_machine_without_sysfs_is_one_node(machine):
    hardware = machine.probe()
    assert hardware.numa_nodes == (tuple(sorted(os.sched_getaffinity(0))),)
    assert (hardware.memory_bytes, hardware.available_bytes, hardware.cpu_quota) == (256 * GIB, 240 * GIB, None)


@pytest.mark.parametrize(
    ("cpus", "allowed"),
    [(machines.RYZEN_9_7950X3D, None), (machines.VM, None), (machines.CORE_I9_13900K, range(16, 32))],
)
def test_cores_of_one_kind_are_not_told_apart(machine, cpus, allowed):
    assert machine.with_cpus(cpus, allowed).probe().slower_cpus == ()


def test_a_systemd_service_gets_the_tightest_limits_of_its_slices(machine):
    groups = {
        "/ai.slice": {"memory.max": 200 * GIB, "memory.high": "max", "cpu.max": "1200000 100000"},
        "/ai.slice/ai-llm.slice": {"memory.max": "max", "memory.high": 180 * GIB, "cpu.max": "max 100000"},
        "/ai.slice/ai-llm.slice/ktray.service": {"memory.max": 190 * GIB, "cpu.max": "200000 10000"},
        "/ai.slice/other.service": {"memory.max": GIB, "cpu.max": "100000 100000"},
    }
    hardware = machine.in_cgroup("/ai.slice/ai-llm.slice/ktray.service", groups).probe()
    assert (hardware.memory_bytes, hardware.cpu_quota) == (180 * GIB, 12)


def test_what_others_in_a_slice_hold_is_not_available_but_their_page_cache_is(machine):
    stat = f"anon {40 * GIB}\nfile {50 * GIB}\nanon_thp {10 * GIB}"
    user = {"memory.max": 100 * GIB, "memory.stat": stat}
    hardware = machine.in_cgroup("/user.slice/session-3.scope", {"/user.slice": user}).probe()
    assert (hardware.memory_bytes, hardware.available_bytes) == (100 * GIB, 60 * GIB)


def test_a_group_outside_the_namespace_falls_back_to_the_mounted_one(machine):
    machine.write({"sys/fs/other/memory.max": GIB})
    assert machine.in_cgroup("/../other", {"/": {"memory.max": 8 * GIB}}).probe().memory_bytes == 8 * GIB


def mounts_v1(top):
    return "\n".join(
        [
            "31 25 0:27 / /sys/fs/cgroup/unified rw,nosuid shared:10 - cgroup2 cgroup2 rw",
            f"36 25 0:32 {top} /sys/fs/cgroup/cpuset rw,nosuid shared:16 - cgroup cgroup rw,cpuset",
            f"37 25 0:33 {top} /sys/fs/cgroup/cpu,cpuacct rw,nosuid shared:17 - cgroup cgroup rw,cpu,cpuacct",
            f"38 25 0:34 {top} /sys/fs/cgroup/memory rw,nosuid shared:18 - cgroup cgroup rw,memory",
        ]
    )


def test_a_slurm_step_gets_its_jobs_limit_in_version_1(machine):
    job = "/slurm/uid_1000/job_42"
    files = {
        "proc/self/cgroup": f"9:memory:{job}/step_0/task_0\n4:cpu,cpuacct:/system.slice/slurmd.service\n0::/",
        "proc/self/mountinfo": mounts_v1("/"),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": NO_LIMIT_V1,
        f"sys/fs/cgroup/memory{job}/memory.limit_in_bytes": 64 * GIB,
        f"sys/fs/cgroup/memory{job}/memory.stat": f"rss 0\ntotal_cache {8 * GIB}\ntotal_rss {GIB}",
        f"sys/fs/cgroup/memory{job}/step_0/task_0/memory.limit_in_bytes": NO_LIMIT_V1,
        "sys/fs/cgroup/cpu,cpuacct/system.slice/cpu.cfs_quota_us": -1,
        "sys/fs/cgroup/cpu,cpuacct/system.slice/cpu.cfs_period_us": 100000,
    }
    hardware = machine.write(files).probe()
    assert (hardware.memory_bytes, hardware.available_bytes, hardware.cpu_quota) == (64 * GIB, 63 * GIB, None)


def test_a_container_without_a_cgroup_namespace_finds_its_groups_below_the_mount(machine):
    top = r"/machine.slice/libpod\x2d1f.scope"
    files = {
        "proc/self/cgroup": f"9:memory:{top}\n4:cpu,cpuacct:{top}/inner",
        "proc/self/mountinfo": mounts_v1(top.replace("\\", r"\134")),
        "sys/fs/cgroup/memory/memory.limit_in_bytes": NO_LIMIT_V1,
        "sys/fs/cgroup/memory/memory.stat": f"hierarchical_memory_limit {48 * GIB}",
        "sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
    }
    hardware = machine.write(files).probe()
    assert (hardware.memory_bytes, hardware.cpu_quota) == (48 * GIB, 1)
