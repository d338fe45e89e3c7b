"""Placing pages on a NUMA node. The nodes' files are made up, since few test machines have two."""

import mmap
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ktray.experts import numa
from ktray.experts.numa import NodePlacement, home_node
from ktray.experts.slices import Expert, SliceMemory
from ktray.weights.mapped import MappedFile
from ktray.weights.quant import F32
from ktray.weights.weight import Weight
from tests.planner.machines import TWO_XEON_6326, VM, Machine
from tests.support import deny_mbind

MIB = 1 << 20
needs_mbind = pytest.mark.skipif(not numa.may_migrate(), reason="mbind is denied here")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


@pytest.fixture
def copies():
    weight = Weight.from_floats(np.ones((64, 1024)))
    return [*SliceMemory(MIB).copy([Expert(weight, weight, weight)])[0]]


def set_node(machine, free, cache):
    """Sizes are in MiB, of a node with 1,000."""
    fields = {"MemTotal": 1000, "MemFree": free, "Active(file)": cache // 2, "Inactive(file)": cache // 2}
    lines = (f"Node 0 {name}: {size << 10:>12} kB" for name, size in fields.items())
    machine.write({"sys/devices/system/node/node0/meminfo": "\n".join(lines)})


def set_pages(machine, weights, home, elsewhere):
    """Between two other mappings, which must not count."""
    start = weights[0].data.ctypes.data
    lines = [
        f"{start - MIB:x} default anon=9999 dirty=9999 N1=9999 kernelpagesize_kB=4",
        f"{start:x} default file=/memfd:ktray-experts\\040(deleted) N0={home} N1={elsewhere} kernelpagesize_kB=4",
        f"{start + MIB:x} default file=/usr/lib/libc.so.6 mapped=9999 N1=9999 kernelpagesize_kB=4",
    ]
    machine.write({"proc/self/numa_maps": "\n".join(lines)})


@pytest.mark.parametrize(
    ("cpus", "own", "node"), [(TWO_XEON_6326, [1, 33], 1), (TWO_XEON_6326, [0, 1], None), (VM, [0, 1], None)]
)
def test_a_shard_has_a_home_only_on_one_of_several_nodes(machine, cpus, own, node):
    assert home_node(own, machine.with_cpus(cpus).root) == node


@needs_mbind
def test_migration_keeps_the_bytes_and_leaves_no_policy_that_could_kill_the_process(copies):
    placement = NodePlacement(min(numa.node_cpus()))
    placement.migrate(copies)
    address = f"{copies[0].data.ctypes.data:x} "
    (line,) = [line for line in Path("/proc/self/numa_maps").read_text().splitlines() if line.startswith(address)]
    assert line.split()[1] == "default"
    assert all((weight.to_floats() == 1).all() for weight in copies)
    assert placement.note() is None


@needs_mbind
def test_the_kernel_understands_the_node_mask(copies):
    start, node = copies[0].data.ctypes.data, min(numa.node_cpus())
    assert numa._mbind(start, mmap.PAGESIZE, numa._MPOL_BIND, node)
    assert f"{start:x} bind:{node} " in Path("/proc/self/numa_maps").read_text()


def test_denied_calls_are_noticed_and_do_no_harm():
    program = (
        "import numpy, ktray.experts.numa as numa, ktray.weights.weight as weight;"
        "numa.NodePlacement(0).migrate([weight.Weight.from_floats(numpy.ones((64, 64)))]);"
        "print(numa.may_migrate())"
    )
    assert subprocess.check_output([sys.executable, deny_mbind.__file__, sys.executable, "-c", program]) == b"False\n"


@pytest.mark.parametrize(
    ("may_migrate", "cache", "cause"),
    [(False, 900, "--cap-add SYS_NICE"), (True, 900, "could not move them"), (True, 0, "the node is full")],
)
def test_pages_on_other_nodes_are_reported_with_the_cause(machine, monkeypatch, copies, may_migrate, cache, cause):
    monkeypatch.setattr(numa, "may_migrate", lambda: may_migrate)
    set_node(machine, free=10, cache=cache)
    placement = NodePlacement(0, machine.root)
    placement.migrate(copies)
    set_pages(machine, copies, home=990, elsewhere=10)
    assert placement.note() is None
    set_pages(machine, copies, home=3 * MIB // mmap.PAGESIZE, elsewhere=MIB // mmap.PAGESIZE)
    assert placement.note().startswith("1.0 MiB of the 4.0 MiB of experts for NUMA node 0 are in other nodes' memory")
    assert cause in placement.note()


@pytest.mark.parametrize(("may_migrate", "free", "drops"), [(False, 10, True), (False, 500, False), (True, 10, False)])
def test_the_models_cache_is_dropped_once_if_nothing_else_makes_room(machine, monkeypatch, may_migrate, free, drops):
    machine.write(dict.fromkeys(("m/a-1.gguf", "m/a-2.gguf", "m/notes.txt", "other/b.gguf"), "x" * 4096))
    weight, dropped = MappedFile.open(machine.root / "m/a-1.gguf").weight("w", F32, (32, 32), 0), []
    monkeypatch.setattr(numa, "may_migrate", lambda: may_migrate)
    monkeypatch.setattr("os.posix_fadvise", lambda file, *_: dropped.append(Path(f"/proc/self/fd/{file}").resolve()))
    set_node(machine, free, cache=400)
    placement = NodePlacement(0, machine.root)
    for _ in range(2):
        placement.make_room([weight])
    assert sorted(path.name for path in dropped) == ["a-1.gguf", "a-2.gguf"] * drops
