"""Which CPUs the expert threads and the GPU stages get."""

import re
from dataclasses import replace

import pytest

from ktray.planner.cores import plan_cores
from ktray.planner.gpu import Gpu
from ktray.planner.hardware import Hardware
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from tests.planner import machines
from tests.planner.hosts import GIB

UNIFORM = Hardware((tuple(range(16)),), 64 * GIB)
TWO_SOCKETS = Hardware(
    numa_nodes=((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)),
    memory_bytes=64 * GIB,
    second_threads=frozenset(range(8, 16)),
    siblings=frozenset((cpu, cpu + 8) for cpu in range(8)),
)


def cores_for(hardware, gpus, has_stages=True, **options):
    """`gpus` is a number of cards, or the NUMA node of each."""
    nodes = [None] * gpus if isinstance(gpus, int) else gpus
    cards = [Gpu(f"GPU-{index}", "Card", 24 * GIB, numa_node=node) for index, node in enumerate(nodes)]
    return plan_cores(Settings(model="any", **options), hardware, cards, has_stages)


@pytest.mark.parametrize(
    ("hardware", "options", "gpus", "shards", "shared"),
    [
        (UNIFORM, {}, 1, [set(range(2, 16))], False),
        (UNIFORM, {}, 0, [set(range(16))], True),
        (TWO_SOCKETS, {}, 1, [{0, 1, 2, 3}, {4, 5, 6, 7}], False),
        (TWO_SOCKETS, {"expert_threads": 3}, 1, [{2, 3}, {7}], False),
        (TWO_SOCKETS, {"expert_threads": 1}, 1, [{3}], False),
        (TWO_SOCKETS, {"numa_nodes": "0-1;4,5"}, 1, [{0, 1}, {4, 5}], False),
        (TWO_SOCKETS, {"numa_nodes": "0;0"}, 1, [{0}, {0}], True),
        (Hardware((tuple(range(16)),), GIB, cpu_quota=4), {}, 1, [{14, 15}], False),
    ],
)
def test_threads_go_to_whole_cores_evenly_over_nodes(hardware, options, gpus, shards, shared):
    cores = cores_for(hardware, gpus, **options)
    assert ([*map(set, cores.shards)], cores.shared) == (shards, shared)


def test_a_container_with_only_a_quota_pins_no_thread_unless_it_is_told_where():
    hardware = Hardware((tuple(range(64)),), GIB, cpu_quota=14, owns_cpus=False)
    cores = cores_for(hardware, 1)
    assert (cores.threads, cores.binds) == (12, False)
    assert "--cpuset-cpus" in cores.notes[0]
    assert cores_for(hardware, 1, numa_nodes="0-11").binds


@pytest.mark.parametrize(
    ("cpus", "quota", "gpus", "idlers"),
    [(4, None, 0, True), (4, 4, 0, True), (4, 2, 0, False), (1, None, 0, False), (4, None, 1, False)],
)
def test_only_a_cpu_stage_with_whole_cores_gets_idlers(cpus, quota, gpus, idlers):
    hardware = Hardware((tuple(range(cpus)),), GIB, cpu_quota=quota)
    assert cores_for(hardware, gpus).idlers == idlers


@pytest.mark.parametrize(
    ("options", "threads", "note"),
    [
        ({"expert_threads": 64}, 16, "using 16"),
        ({"expert_threads": 12}, 12, "more than the 8 free cores"),
        ({"numa_nodes": "2"}, 1, "all the nodes are '0-3,8-11;4-7,12-15'"),
    ],
)
def test_a_doubtful_number_of_threads_gets_a_note(options, threads, note):
    cores = cores_for(TWO_SOCKETS, 1, **options)
    assert sum(map(len, cores.shards)) == threads
    assert note in cores.notes[0]


@pytest.mark.parametrize(
    ("taken", "options", "shards", "note"),
    [
        ({3, 15}, {"expert_threads": 4}, [{1, 2}, {5, 6}], None),
        ({3, 15}, {}, [{0, 1, 2}, {4, 5, 6}], "have CPUs 3,7,11,15, which leaves 6 of 8 threads"),
        ({0, 1, 2, 3}, {}, [{4, 5, 6, 7}], "leaves 4 of 8 threads"),
        (set(range(7)), {}, [{7}], "leaves 1 of 8 threads"),
        ({3}, {"numa_nodes": "0-1;4-5"}, [{0, 1}, {4, 5}], None),
    ],
)
def test_threads_keep_off_the_cores_that_are_taken(taken, options, shards, note):
    cores = cores_for(replace(TWO_SOCKETS, taken_cpus=frozenset(taken)), 1, **options)
    assert ([*map(set, cores.shards)], cores.binds) == (shards, True)
    assert note in cores.notes[0] if note else not cores.notes


@pytest.mark.parametrize(
    ("taken", "options", "cause"), [(range(8), {}, "have every core"), ([1], {"numa_nodes": "0-3"}, "--numa-nodes")]
)
@pytest.mark.parametrize("gpus", [0, 1])
def test_with_no_core_to_be_had_threads_are_not_pinned(taken, options, cause, gpus):
    cores = cores_for(replace(TWO_SOCKETS, taken_cpus=frozenset(taken)), gpus, **options)
    assert (cores.binds, cores.shared, cores.idlers) == (False, True, False)
    assert re.search(f"{cause}.* unpinned", cores.notes[0])


def test_a_host_with_only_experts_leaves_a_core_for_their_calls():
    cores = cores_for(UNIFORM, 0, has_stages=False)
    assert ([*map(set, cores.shards)], cores.shared, cores.idlers) == ([set(range(1, 16))], False, False)


@pytest.mark.parametrize("cpus", [machines.VM, machines.VM_WITH_A_CACHE_FOR_EACH_CORE])
def test_a_uniform_machine_gives_its_highest_cpus_and_leaves_the_stage_to_linux(machine, cpus):
    cores = cores_for(machine.with_cpus(cpus).probe(), [0])
    assert (cores.shards, cores.stage_cpus, cores.shared) == ((tuple(range(15, 1, -1)),), (None,), False)


@pytest.mark.parametrize(
    ("cpus", "fastest"),
    [
        (machines.CORE_I9_13900K, range(0, 16, 2)),
        (machines.CORE_ULTRA_5_245K, [0, 1, 10, 11, 12, 13]),
        (machines.CORE_ULTRA_7_155H, [0, 1, 3, 6, 8, 10]),
        (machines.RYZEN_AI_9_HX_370, range(4)),
        (machines.RYZEN_AI_9_HX_370_BEFORE_LINUX_6_13, range(4)),
        (machines.GB10, [*range(5, 10), *range(15, 20)]),
    ],
)
def test_performance_cores_come_first(machine, cpus, fastest):
    hardware = machine.with_cpus(cpus).probe()
    assert set(cores_for(hardware, 0, expert_threads=len(fastest)).shards[0]) == set(fastest)
    (every,) = cores_for(hardware, 0).shards
    assert set(every[: len(fastest)]) == set(fastest)
    assert set(every) == hardware.cpus - hardware.second_threads


def test_low_power_cores_come_last(machine):
    assert set(cores_for(machine.with_cpus(machines.CORE_ULTRA_7_155H).probe(), 0).shards[0][-2:]) == {20, 21}


def test_a_stage_gets_a_performance_core_and_ray_an_efficiency_core(machine):
    cores = cores_for(machine.with_cpus(machines.CORE_ULTRA_5_245K).probe(), 1)
    assert cores.stage_cpus == (0,)
    assert set(range(14)) - set(cores.shards[0]) == {0, 2}


@pytest.mark.parametrize(
    ("cpus", "threads", "each"),
    [(machines.RYZEN_9_7950X3D, 6, 3), (machines.EPYC_7763, 16, 2), (machines.EPYC_7763, 8, 1)],
)
def test_few_threads_are_spread_over_the_chiplets(machine, cpus, threads, each):
    hardware = machine.with_cpus(cpus).probe()
    (shard,) = cores_for(hardware, 1, expert_threads=threads).shards
    assert [len(set(shard) & set(group)) for group in hardware.cache_groups] == [each] * (threads // each)
    assert hardware.second_threads.isdisjoint(shard)


def test_with_second_threads_a_stage_runs_near_its_card_and_costs_the_shards_no_core(machine):
    hardware = machine.with_cpus(machines.TWO_XEON_6326).probe()
    cores = cores_for(hardware, [1, 0, 1])
    assert [cpu % 2 for cpu in cores.stage_cpus] == [1, 0, 1]
    assert len(hardware.second_threads.intersection(cores.stage_cpus)) == 3
    assert [*map(set, cores.shards)] == [set(range(0, 32, 2)), set(range(1, 32, 2))]


def test_without_second_threads_the_spare_cores_are_those_near_the_cards():
    cores = cores_for(Hardware((tuple(range(8)), tuple(range(8, 16))), GIB), [1, 1, 1])
    assert (cores.stage_cpus, cores.threads) == ((8, 9, 10), 12)
    assert set(cores.shards[1]) == set(range(11, 16))


@pytest.mark.parametrize(
    ("options", "node"), [({}, None), ({}, 7), ({"expert_threads": 16}, 1), ({"numa_nodes": "4-7,12-15"}, 1)]
)
def test_a_stage_is_not_pinned_if_no_cpu_is_known_to_be_near_and_free(options, node):
    assert cores_for(TWO_SOCKETS, [node], **options).stage_cpus == (None,)


def test_a_cards_slot_decides_where_its_stage_runs_and_the_cpu_is_claimed(machine, planner_of):
    machine.with_cpus(machines.TWO_XEON_6326).add_nvidia(machines.RTX_3090, machines.RTX_3090, numa_nodes=[1, 0])
    plan = make_plan(Settings(model="any", gpu_expert_cache="0"), planner_of("tiny").model, machine.probe())
    assert [stage.cpus for stage in plan.stages] == [(33,), (32,)]
    assert plan.bound_cpus(0) == set(range(34))


@pytest.mark.parametrize(
    ("text", "nodes"), [("0,1", [0, 1]), ("0-1", [0, 1]), ("0;1", [0, 1]), (" 0, 1", [0, 1]), ("1", [1]), ("0", [0])]
)
def test_numa_nodes_that_are_all_node_numbers_mean_the_nodes(machine, text, nodes):
    cores = cores_for(machine.with_cpus(machines.TWO_XEON_6326).probe(), 1, numa_nodes=text)
    assert [*map(set, cores.shards)] == [set(range(node, 32, 2)) for node in nodes]
    assert "read as the numbers of NUMA nodes" in cores.notes[0]


def test_node_numbers_are_linuxs_also_where_only_some_nodes_are_allowed(machine):
    hardware = machine.with_cpus(machines.TWO_XEON_6326, allowed=range(1, 64, 2)).probe()
    assert cores_for(hardware, [1], numa_nodes="1").threads == 16


@pytest.mark.parametrize(
    ("options", "shards"),
    [
        ({"numa_nodes": "0,1", "expert_threads": 2}, [{0, 1}]),
        ({"numa_nodes": "0-1;2-3"}, [{0, 1}, {2, 3}]),
        ({"numa_nodes": "0-4"}, [set(range(5))]),
    ],
)
def test_lists_of_cpus_stay_lists_of_cpus(options, shards):
    four_nodes = Hardware(tuple(tuple(range(first, first + 4)) for first in range(0, 16, 4)), GIB)
    cores = cores_for(four_nodes, 1, **options)
    assert ([*map(set, cores.shards)], cores.notes) == (shards, ())


def test_node_numbers_that_the_machine_lacks_are_cpus_with_a_note():
    cores = cores_for(UNIFORM, 1, numa_nodes="0,1")
    assert cores.notes == ("--numa-nodes lists CPUs, so experts run on only 2 of 16; all the nodes are '0-15'",)
