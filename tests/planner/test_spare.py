"""What becomes of spare GPU memory, for DeepSeek-R1 at full size."""

from dataclasses import replace

import pytest

from ktray.errors import KtrayError
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.planner import DoesNotFit
from ktray.planner.speed import estimate_speed
from ktray.settings import parse_settings

GIB = 1 << 30


@pytest.fixture
def planner(planner_of):
    return planner_of("R1-UD-Q2_K_XL")


def plan_on(planner, *gibs, host=None, **options):
    gpus = tuple(Gpu(f"GPU-{i}", "Card", int(size * GIB)) for i, size in enumerate(gibs))
    planner.cluster = Cluster([Hardware((tuple(range(32)),), 512 * GIB, gpus, **host or {})])
    return planner.plan(parse_settings({"model": "any"} | options))


@pytest.mark.parametrize(("cards", "options"), [([24], {}), ([24, 48], {}), ([80], {"stages": 3})])
def test_the_cache_takes_what_is_left_but_a_margin(planner, cards, options):
    plan = plan_on(planner, *cards, **options)
    assert all(stage.cached_experts and stage.stream_bytes for stage in plan.stages)
    assert plan.kv_tokens == 32768
    for budget in planner.memory(plan).gpus:
        assert 0.02 < budget.left / budget.capacity < 0.08


def test_a_cache_speeds_up_the_estimate(planner):
    cached, bare = (plan_on(planner, 80, gpu_expert_cache=size) for size in ("25%", 0))
    assert [plan.stages[0].cached_experts for plan in (cached, bare)] == [64, 0]
    assert bare.stages[0].stream_bytes
    with_cache, without = (estimate_speed(p, planner.cluster).experts for p in (cached, bare))
    assert with_cache == pytest.approx(0.75 * without)


@pytest.mark.parametrize(
    ("cards", "options", "chunk"),
    [
        ([24], {}, 4096),
        ([24], {"context_length": "128k"}, 2048),
        ([24], {"chunk_size": 300}, 300),
        ([24], {"expert_streaming": False}, 512),
        ([24], {"host": {"object_store_bytes": 256 << 20}}, 1024),
        ([], {}, 512),
    ],
)
def test_chunks_grow_where_experts_stream_and_memory_allows(planner, cards, options, chunk):
    plan = plan_on(planner, *cards, **options)
    assert plan.max_tokens == chunk
    assert chunk <= 512 or plan.stages[0].stream_bytes


def test_a_size_is_for_each_gpu(planner):
    for budget in planner.memory(plan_on(planner, 24, 48, gpu_expert_cache="8 GiB")).gpus:
        assert 7 * GIB < budget.cache <= 8 * GIB


def test_a_cache_that_does_not_fit_is_refused_with_a_way_out(planner):
    with pytest.raises(DoesNotFit, match=r"GPU 0 is .* short.*it fits with no --gpu-expert-cache"):
        plan_on(planner, 24, gpu_expert_cache="20GiB")


@pytest.mark.parametrize("cache", [None, "100%", "1 TiB"])
def test_a_model_that_fits_runs_wholly_on_the_gpus(planner, cache):
    plan = plan_on(planner, 141, 141, gpu_expert_cache=cache)
    assert (plan.shards, plan.host_expert_layers) == ((), [])
    assert "all experts on the GPU" in plan.summary()


def test_its_chunks_grow_too_but_never_into_the_margin(planner):
    assert plan_on(planner, 300).max_tokens == 4096
    used = planner.memory(plan_on(planner, 300, chunk_size=512)).gpus[0].used
    tight = plan_on(planner, (used / GIB + 0.4) / 0.98)
    assert (tight.shards, tight.max_tokens) == ((), 512)


@pytest.mark.parametrize("cache", [0, "50%", "30GiB"])
def test_but_not_when_the_cache_is_to_be_smaller(planner, cache):
    assert plan_on(planner, 141, 141, gpu_expert_cache=cache).gpu_expert_layers == ()


def test_a_card_with_nothing_to_spare_still_runs_the_model(planner):
    bare = plan_on(planner, 24, gpu_expert_cache=0, expert_streaming=False)
    assert planner.memory(bare).pinned[0].experts == 0
    plan = plan_on(planner, planner.memory(bare).gpus[0].used / GIB + 0.01)
    assert replace(plan.stages[0], gpu=None) == replace(bare.stages[0], gpu=None)
    assert "no memory left to stream experts through" in plan.notes[-1]


def test_only_as_many_layers_are_pinned_as_may_be(planner):
    assert plan_on(planner, 24).stages[0].pinned_layers == 58
    assert (
        90 * GIB
        < planner.memory(plan_on(planner, 24, 24, host={"pinned_limit": 100 * GIB})).pinned[0].used
        <= 100 * GIB
    )
    assert (
        190 * GIB < planner.memory(plan_on(planner, 24, host={"available_bytes": 200 * GIB})).pinned[0].used < 198 * GIB
    )
    assert plan_on(planner, 24, cuda_registration=False).stages[0].pinned_layers == 0


@pytest.mark.parametrize(("cards", "size", "cause"), [([], "8GiB", "no GPU"), ([24], "10MiB", "too small")])
def test_a_cache_that_can_hold_nothing_is_noted(planner, cards, size, cause):
    assert any(cause in note for note in plan_on(planner, *cards, gpu_expert_cache=size).notes)


@pytest.mark.parametrize("text", ["8", "-1", "101%", "lots", "", "1e9%"])
def test_a_bad_size_is_refused(text):
    with pytest.raises(KtrayError, match=r"gpu_expert_cache cannot be .*such as 8GiB"):
        parse_settings({"model": "any", "gpu_expert_cache": text})
