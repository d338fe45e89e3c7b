"""For any settings on any machine, the plan is refused with a reason, or every warm-up shape fits its buffers."""

import collections
import random

import pytest

from ktray.attention import workspace
from ktray.attention.spec import PAGE_SIZE
from ktray.errors import KtrayError
from ktray.messages.generation import Request
from ktray.models.model import Model
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.planner import DoesNotFit, LacksHardware
from ktray.settings import parse_settings
from ktray.stage.batch import captured_steps, largest_step, make_batch
from tests.planner.hosts import assert_placed_soundly, cluster_of, host
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.sparse import DOWNLOADS
from tests.support.tiny import tiny_model

GIB = 1 << 30


def random_options(rng, layers, largest):
    def size(most):
        """Often at or beside a power of two, where the edges are."""
        return max(1, min(most, 2 ** rng.randint(0, most.bit_length()) + rng.choice([-1, 0, 0, 1, 5])))

    cuts = sorted(rng.sample(range(1, layers), rng.randint(0, 2)))
    options = {
        "context_length": size(largest),
        "kv_tokens": size(largest),
        "chunk_size": size(min(largest, 65536)),
        "max_batch_size": size(min(largest // 32, 1024)),
        "stages": rng.randint(1, 5),
        "layer_split": [stop - start for start, stop in zip([0, *cuts], [*cuts, layers], strict=True)],
        "gpu_expert_layers": rng.sample(range(layers), rng.randint(1, 3)),
        "experts_from_disk": True,
        "cuda_graphs": False,
        "cuda_registration": False,
        "micro_batches": rng.randint(1, 3),
        "gpu_expert_cache": rng.choice(["0", "3%", "50%", "2GiB"]),
        "expert_streaming": False,
    }
    return {name: value for name, value in options.items() if rng.random() < 0.4}


def random_hardware(rng):
    nodes, cores = rng.choice([1, 2, 4]), rng.choice([1, 8, 32])
    gpus = [Gpu(f"GPU-{i}", "Card", rng.choice([4, 8, 12, 24, 80]) * GIB) for i in range(rng.randint(0, 4))]
    cpus = tuple(tuple(range(node * cores, (node + 1) * cores)) for node in range(nodes))
    return Hardware(cpus, rng.choice([32, 128, 256, 1024]) * GIB, tuple(gpus))


def random_cluster(rng, scale):
    def one():
        cores, numa_nodes = rng.choice([2, 8]), rng.choice([1, 2])
        return host(
            2 + scale * rng.choice([8, 32, 64, 128, 256]),
            *(1 + scale * rng.choice([4, 12, 24, 80]) for _ in range(rng.choice([0, 0, 1, 2]))),
            cores=cores,
            numa_nodes=numa_nodes,
            role=rng.choice(["any", "any", "stages", "experts"]),
            taken_cpus=frozenset(range(rng.choice([0, 0, 1, cores * numa_nodes]))),
        )

    return cluster_of(*(one() for _ in range(rng.randint(2, 5))))


def assert_warm_up_fits(plan):
    assert [layer for stage in plan.stages for layer in stage.layers] == [*range(plan.model.layers)]
    assert all(stage.layers for stage in plan.stages)
    assert plan.context_length <= plan.kv_tokens
    assert plan.max_sequences <= plan.max_tokens
    room = workspace.index_counts(plan.attention, plan.attention_limits(0))
    for chunks in [largest_step(plan), *captured_steps(plan)]:
        batch = make_batch(chunks)
        assert all(len(values) <= room[name] for name, values in vars(batch).items())
        assert batch.slots.max() < plan.pages * PAGE_SIZE
        assert len(set(batch.slots.tolist())) == len(batch.slots)
        assert batch.lengths.max() <= plan.context_length
        assert all(len(batch.slots) <= slot.shape[0] for shard in plan.shards for slot in shard.layout.slots)
        assert all(len(chunks) <= plan.link_layout(i).slots[0].shape[0] for i in range(len(plan.stages)))


@pytest.mark.parametrize("name", DOWNLOADS)
def test_full_size_models(name, planner_of):
    planner = planner_of(name)
    outcomes = collections.Counter()
    for seed in range(100):
        rng = random.Random(seed)
        planner.cluster = Cluster([random_hardware(rng)])
        options = {"model": name} | random_options(rng, planner.model.spec.layers, 1 << 18)
        try:
            plan = planner.plan(parse_settings(options))
            outcomes["planned"] += 1
        except DoesNotFit as refusal:
            if not refusal.way_out:
                continue
            plan = planner.plan(parse_settings(options | refusal.way_out))
            outcomes["helped"] += 1
        except KtrayError as refusal:
            named = [option for option in options if option in str(refusal).replace("-", "_")]
            outcomes["refused" if named else f"seed {seed} names no option: {refusal}"] += 1
            continue
        assert planner.memory(plan).fits
        assert_warm_up_fits(plan)
    assert set(outcomes) == {"planned", "helped", "refused"}
    assert min(outcomes.values()) >= 5


@pytest.mark.parametrize(("name", "scale", "largest"), [("R1-UD-Q2_K_XL", 1, 1 << 16), ("tiny", 1 / 64, 1 << 13)])
def test_clusters(name, scale, largest, planner_of):
    planner, outcomes = planner_of(name), collections.Counter()
    for seed in range(60):
        rng = random.Random(seed)
        planner.cluster = random_cluster(rng, scale)
        options = random_options(rng, planner.model.spec.layers, largest) if seed % 2 else {}
        options |= {"model": name, "nodes": rng.choice([None, rng.randint(1, 4)])}
        try:
            plan = planner.plan(parse_settings(options))
        except DoesNotFit as refusal:
            if not refusal.way_out:
                continue
            plan = planner.plan(parse_settings(options | refusal.way_out))
            outcomes["helped"] += 1
        except LacksHardware:
            outcomes["lacking"] += 1
            continue
        except KtrayError as refusal:
            named = [option for option in options if option in str(refusal).replace("-", "_")]
            outcomes["refused" if named else f"seed {seed} names no option: {refusal}"] += 1
            continue
        assert_placed_soundly(plan, planner)
        assert_warm_up_fits(plan)
        outcomes["remote experts" if plan.remote_layers else "local experts"] += 1
    assert set(outcomes) | {"helped"} == {"local experts", "remote experts", "helped", "lacking", "refused"}
    assert min(outcomes["local experts"], outcomes["remote experts"]) >= 10


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_small_models_warm_up_and_answer(family, device):
    model, ran = tiny_model(family, "safetensors"), 0
    for seed in range(12):
        options = random_options(random.Random(seed), Model(model.path).spec.layers, 256)
        options = {"stages": None, "kv_tokens": 256} | options
        accepted = []
        try:
            pipeline = Pipeline(model.path, device, before_stages=accepted.append, **options)
        except KtrayError:
            if accepted:
                raise
            continue
        with pipeline:
            assert_warm_up_fits(pipeline.plan)
            context = pipeline.plan.context_length
            requests = [Request(tuple(random_tokens(model, n)), min(3, context - n)) for n in (1, context - 1)]
            for request, tokens in zip(requests, pipeline.generate(requests), strict=True):
                assert_greedy(model, request, tokens, tolerance(device, "safetensors"))
        ran += 1
    assert ran >= 6
