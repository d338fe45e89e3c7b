"""Plans that span hosts, for DeepSeek-R1 at full size and for a tiny model."""

import re
from dataclasses import replace

import pytest

from ktray.errors import PlanError
from ktray.planner import fitting
from ktray.planner.hardware import Network
from ktray.planner.outline import outline
from ktray.planner.planner import DoesNotFit, LacksHardware
from ktray.planner.speed import estimate_speed
from ktray.settings import parse_settings
from tests.planner.hosts import GIB, assert_placed_soundly, cluster_of, host

FOR_STAGES, FOR_EXPERTS = host(8, role="stages"), host(8, role="experts")


@pytest.fixture
def r1(planner_of):
    return planner_of("R1-UD-Q2_K_XL")


@pytest.fixture
def tiny(planner_of):
    return planner_of("tiny")


def plan_on(planner, *hosts, **options):
    planner.cluster = cluster_of(*hosts)
    plan = planner.plan(parse_settings({"model": "any"} | options))
    assert_placed_soundly(plan, planner)
    return plan


def places(plan):
    """For each stage, its host and that of its experts."""
    return " ".join(plan.hosts[stage.host] + plan.hosts[stage.expert_host] for stage in plan.stages)


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ([host(256, 24), host(512, 24)], "aa"),
        ([host(64, 24), host(256, 24), host(512, 24)], "bb"),
        ([host(256, 24), host(256, 24, 24)], "bb bb"),
        ([host(512), host(256, 24)], "bb"),
        ([host(128, 24), host(512), host(128, 24)], "aa cc"),
        ([host(64, 24, 24), host(64, 24, 24), host(200, 24), host(200, 24)], "aa aa cc"),
        ([host(512, 24, role="experts"), host(256, 24)], "bb"),
        ([host(512, 24, role="stages"), host(256, 24, role="experts"), host(256)], "ac"),
        ([host(100)] * 4, "aa bb cc"),
    ],
)
def test_the_fewest_hosts_are_used_and_those_with_the_most_gpus(r1, hosts, expected):
    assert places(plan_on(r1, *hosts)) == expected


def test_a_host_that_is_enough_gets_the_plan_that_it_gets_alone(r1):
    assert plan_on(r1, host(256, 24), host(256, 24), host(512)) == plan_on(r1, host(256, 24))


def test_layers_follow_ram_so_that_experts_stay_with_their_stage(r1):
    plan = plan_on(r1, host(64, 24, 24), host(192, 24))
    assert places(plan) == "aa aa bb"
    assert len(plan.stages[2].layers) > 40
    assert all(stage.cached_experts and stage.pinned_layers for stage in plan.stages if stage.layers.stop > 3)


def test_a_stage_is_cut_to_keep_what_fits_and_spread_the_rest(r1):
    plan = plan_on(r1, host(64, 24), host(96), host(96, numa_nodes=2), host(96, numa_nodes=2), cache_ram="0")
    assert (places(plan), plan.distinct_gpus) == ("aa ab ac", 1)
    assert [plan.shards_of(stage) for stage in range(3)] == [[0], [1], [2, 3]]
    assert [plan.gpu_share(stage).pieces for stage in range(3)] == [1, 1, 2]
    assert plan.gpu_share(0).computes
    home = r1.memory(plan).hosts[0]
    assert 0.04 * home.capacity < home.left < 0.05 * home.capacity + max(plan.sizes.experts)


def test_a_gpu_with_no_room_for_a_second_stage_sends_all_experts_away(r1):
    options = {"kv_tokens": 32768, "gpu_expert_cache": "0", "expert_streaming": False}
    (gpu,) = r1.memory(plan_on(r1, host(256, 24), **options)).gpus
    assert places(plan_on(r1, host(64, gpu.used / GIB + 0.1), host(256), **options)) == "ab"


def test_stages_that_are_asked_for_are_not_cut(r1):
    plan = plan_on(r1, host(64, 24), host(256), stages=1, gpu_expert_cache="2GiB")
    assert (places(plan), plan.max_tokens) == ("ab", 512)
    assert "the experts are on other nodes than the GPUs" in plan.notes[-1]


@pytest.mark.parametrize(
    ("stages", "expected"), [(2, "a0 a1"), (3, "a0 a1 b0"), (4, "a0 a1 b0 c0"), (5, "a0 a0 a1 b0 c0")]
)
def test_more_stages_take_other_hosts_gpus_before_they_share_one(r1, stages, expected):
    plan = plan_on(r1, host(256, 24, 24), host(256, 24), host(256, 24), stages=stages)
    assert " ".join(stage.gpu.uuid.removeprefix("GPU-") for stage in plan.stages) == expected


@pytest.mark.parametrize(
    ("hosts", "options", "expected"),
    [
        ([FOR_STAGES, FOR_STAGES, FOR_EXPERTS], {"nodes": 3}, "ac bc"),
        ([FOR_EXPERTS, FOR_STAGES, FOR_STAGES], {"nodes": 3}, "ba ca"),
        ([FOR_STAGES, FOR_STAGES, FOR_EXPERTS], {}, "ac"),
        ([FOR_STAGES, FOR_EXPERTS, FOR_EXPERTS], {"nodes": 3}, "ab ac"),
        ([FOR_STAGES, FOR_EXPERTS], {"stages": 2}, "ab ab"),
        ([host(8)] * 3, {"nodes": 2}, "aa bb"),
        ([host(8)] * 3, {"nodes": 2, "stages": 1}, "ab"),
        ([host(8), FOR_EXPERTS], {"nodes": 2}, "aa ab"),
        ([host(8, 24), host(8)], {"nodes": 2}, "aa ab"),
        ([host(8, 24), host(8)], {"nodes": 2, "device": "cpu"}, "aa bb"),
        ([host(8, 24, 24), host(8, 24, 24)], {"nodes": 2, "stages": 2}, "aa bb"),
        ([host(8, 24, role="stages")], {}, "aa"),
    ],
)
def test_roles_and_a_number_of_nodes_are_followed(tiny, hosts, options, expected):
    assert places(plan_on(tiny, *hosts, **options)) == expected


def test_a_stage_with_only_dense_layers_calls_no_shard(tiny):
    plan = plan_on(tiny, FOR_STAGES, FOR_STAGES, FOR_EXPERTS, nodes=3, layer_split="1,3")
    assert (plan.shards_of(0), plan.shards_of(1), plan.gpu_share(0).computes) == ([], [0], False)


@pytest.mark.parametrize(
    ("hosts", "options", "cause"),
    [
        ([], {}, "the cluster has 0 nodes"),
        ([host(8)] * 2, {"nodes": 3}, "on 3 nodes, but the cluster has 2"),
        ([host(8), host(8, 24, role="experts")], {"device": "cuda"}, "needs an NVIDIA GPU.* nodes that may run stages"),
        ([FOR_EXPERTS] * 2, {}, "no node may run stages"),
        ([FOR_STAGES] * 2, {}, "no node may hold the .* of experts"),
        ([FOR_STAGES, FOR_EXPERTS], {"nodes": 1}, "--nodes 1 leaves no node that may hold"),
        ([host(8, 24), FOR_STAGES], {"nodes": 2}, "1 can run a stage on a GPU and 1 may hold experts"),
        ([host(8, 24), host(8)], {"nodes": 2, "gpu_expert_layers": "0-3"}, "that b could take; lower it to 1"),
    ],
)
def test_what_more_hardware_could_cure_is_told_apart(tiny, hosts, options, cause):
    with pytest.raises(LacksHardware, match=cause):
        plan_on(tiny, *hosts, **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nodes": 3, "stages": 1}, "more than the 2 that 1 stage can use"),
        ({"nodes": 8}, "more than the 7 that 4 layers can use"),
        ({"nodes": 3, "context_length": 9000}, "beyond the model's limit"),
        ({"device": "cuda", "stages": 5}, "more than the model's 4 layers"),
    ],
)
def test_what_no_hardware_could_cure_is_said_first(tiny, options, cause):
    with pytest.raises(PlanError, match=cause) as refusal:
        plan_on(tiny, host(8), **options)
    assert not isinstance(refusal.value, LacksHardware)


@pytest.mark.parametrize(
    ("hosts", "short", "kind", "grown"),
    [
        ([host(64, 24), host(64), host(64)], "node c", "RAM", lambda more: [host(64, 24), host(64), host(64 + more)]),
        ([host(4, 8), host(256)], "GPU 0 on a", "GPU memory", lambda more: [host(4, 8 + more), host(256)]),
    ],
)
def test_a_cluster_that_is_too_small_is_told_how_much_more_is_enough(r1, hosts, short, kind, grown):
    with pytest.raises(DoesNotFit, match=rf"^{short} is .* short") as refusal:
        plan_on(r1, *hosts)
    plan_on(r1, *hosts, **refusal.value.way_out)
    more = float(re.search(rf"needs ([\d.]+) GiB more {kind} in all", str(refusal.value))[1])
    plan_on(r1, *grown(more + 0.1))
    with pytest.raises(DoesNotFit):
        plan_on(r1, *grown(more - 1))


def test_too_few_nodes_asked_for_is_the_first_way_out(r1):
    with pytest.raises(DoesNotFit, match=r"on 1 of the cluster's 2 nodes.*it fits with no --nodes$"):
        plan_on(r1, host(128, 24), host(128, 24), nodes=1)


def test_each_host_caches_the_prefixes_of_its_own_layers(r1):
    hosts = host(64, 24), host(128, 24), host(128)
    plan = plan_on(r1, *hosts, nodes=3, cache_ram="8GiB")
    layers = [len(plan.stage_layers_on(index)) for index in range(3)]
    assert [ram.cache for ram in r1.memory(plan).hosts] == [plan.ram_pages * plan.page_bytes * n for n in layers]
    assert (sum(layers), layers[2]) == (61, 0)
    shares = [ram.cache / (ram.cache + ram.left) for ram in r1.memory(plan_on(r1, *hosts, nodes=3)).hosts]
    assert max(shares) == pytest.approx(0.25, abs=0.01)


def test_chunks_grow_only_as_far_as_every_object_store_allows(r1):
    roomy = plan_on(r1, host(256, 24), host(256, 24), nodes=2)
    store = roomy.object_store_bytes_on(1) - 1
    tight = plan_on(r1, host(256, 24), host(256, 24, object_store_bytes=store), nodes=2)
    assert (roomy.max_tokens, tight.max_tokens) == (4096, 2048)


def test_a_host_holds_the_buffers_of_the_calls_that_it_takes_part_in(tiny):
    plan = plan_on(tiny, FOR_STAGES, FOR_STAGES, FOR_EXPERTS, nodes=3)
    mailbox = plan.shards[0].layout.size
    assert plan.exchange_bytes(2) == 2 * mailbox
    assert plan.exchange_bytes(0) == plan.exchange_bytes(1) > mailbox
    assert plan.object_store_bytes == max(map(plan.object_store_bytes_on, range(3)))


def test_remote_shards_cost_a_call_a_layer_and_remote_stages_a_few_a_step(r1):
    def speed(*hosts, **options):
        plan = plan_on(r1, *hosts, **options)
        return estimate_speed(plan, r1.cluster), plan.notes

    alone, notes = speed(host(256, 24))
    assert (alone.remote_stages, alone.remote_shards, notes) == (0, 0, ())
    stages, notes = speed(host(128, 24), host(128, 24))
    assert stages.remote_shards == 0
    assert f"adds about {1000 * stages.remote_stages:.1f} ms a token" in notes[0]
    near, notes = speed(host(64, 24), host(256, network=Network(1e-3, 1e9)), stages=1)
    assert re.search(rf"58 layers \(3-60\) .* {1000 * near.remote_shards:.1f} ms a token", notes[0])
    assert near.remote_stages == 0 < stages.remote_stages < near.remote_shards / 4
    far, _ = speed(host(64, 24), host(256, network=Network(3e-3, 1e8)), stages=1)
    assert far.remote_shards - near.remote_shards == pytest.approx(58 * (2e-3 + 2 * 4 * 7168 * 9e-9), rel=0.01)
    assert far.tokens_per_second < near.tokens_per_second < alone.tokens_per_second


def test_the_outline_and_the_summary_say_where_things_are(r1):
    plan = plan_on(r1, host(64, 24), host(256, numa_nodes=2))
    parts = outline(plan)
    assert [[part["node"] for part in parts[kind]] for kind in ("stages", "shards")] == [["a", "a"], ["a", "b", "b"]]
    assert sum(shard["experts"] for shard in parts["shards"]) == sum(plan.sizes.experts)
    assert plan.summary().startswith("2 nodes; 2 stages on Card; 3 expert shards")


def test_sixteen_hosts_take_few_layouts(r1, monkeypatch):
    layouts, lay_out = [], fitting.lay_out
    monkeypatch.setattr(fitting, "lay_out", lambda *given: layouts.append(given) or lay_out(*given))
    hosts = [host(20 + index, *[24] * (index % 4 == 0)) for index in range(16)]
    assert len(plan_on(r1, *hosts).hosts) < 12
    assert len(layouts) < 100


def test_a_host_whose_cores_are_all_taken_runs_unpinned(tiny):
    full = replace(FOR_STAGES, taken_cpus=FOR_STAGES.cpus)
    plan = plan_on(tiny, full, FOR_STAGES, replace(full, role="experts"), nodes=3)
    assert [stage.binds for stage in plan.stages] == [False, True]
    assert (plan.shards[0].binds, plan.shares_cores, plan.bound_cpus(0), plan.bound_cpus(2)) == (
        False,
        True,
        set(),
        set(),
    )
    assert [note[:4] for note in plan.notes if "unpinned" in note] == ["on a", "on c"]
