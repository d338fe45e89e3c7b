import re
from dataclasses import replace

import pytest

from ktray.errors import PlanError
from ktray.models.model import Model
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.planner import Planner, make_plan
from ktray.settings import Settings
from tests.support.tiny import tiny_model

GIB = 1 << 30


@pytest.fixture(scope="module")
def model():
    return Model(tiny_model("deepseek_v3", "gguf-quant").path)


def machine(*gpu_bytes, memory=64 * GIB):
    gpus = tuple(Gpu(f"GPU-{i}", "Test card", size) for i, size in enumerate(gpu_bytes))
    return Hardware((tuple(range(16)),), memory, gpus)


def plan(model, hardware, **options):
    """What becomes of spare GPU memory has tests of its own."""
    return make_plan(Settings(model="any", gpu_expert_cache="0", expert_streaming=False, **options), model, hardware)


@pytest.mark.parametrize(
    ("gpus", "stages", "placement"),
    [
        (0, None, [None]),
        (2, None, [0, 1]),
        (2, 1, [0]),
        (1, 3, [0, 0, 0]),
        (2, 4, [0, 0, 1, 1]),
        (8, None, [0, 1, 2, 3]),
    ],
)
def test_stages_cover_the_layers_in_order(model, gpus, stages, placement):
    hardware = machine(*[24 * GIB] * gpus)
    planned = plan(model, hardware, stages=stages).stages
    assert [stage.gpu and hardware.gpus.index(stage.gpu) for stage in planned] == placement
    assert [layer for stage in planned for layer in stage.layers] == [0, 1, 2, 3]
    assert all(stage.layers for stage in planned)


def test_a_placement_given_by_hand_is_followed(model):
    planned = plan(model, machine(8 * GIB, 24 * GIB), layer_split="3,1", gpu_expert_layers="0-1,3")
    assert [stage.layers for stage in planned.stages] == [range(3), range(3, 4)]
    assert (planned.gpu_expert_layers, planned.host_expert_layers) == ((1, 3), [2])
    assert plan(model, machine(8 * GIB), gpu_expert_layers="0-3").shards == ()


def test_without_a_gpu_its_experts_go_to_the_host_with_a_note(model):
    planned = plan(model, machine(), gpu_expert_layers="1")
    assert planned.host_expert_layers == [1, 2, 3]
    assert "no GPU" in planned.notes[0]


def test_a_larger_gpu_gets_more_layers(model):
    assert [len(stage.layers) for stage in plan(model, machine(8 * GIB, 24 * GIB)).stages] == [1, 3]


@pytest.mark.parametrize("sizes", [(24, 0.5), (0.5, 24), (24, 0.5, 0.1, 24)])
def test_a_card_with_no_room_is_left_out_with_a_note(model, sizes):
    planned = plan(model, machine(*(int(size * GIB) for size in sizes)))
    assert [stage.gpu.free_bytes for stage in planned.stages] == [24 * GIB] * sizes.count(24)
    assert planned.kv_tokens == 32768
    assert f"GPU {sizes.index(0.5)} (Test card) is left out" in " ".join(planned.notes)


def test_memory_that_other_programs_hold_gets_a_note(model):
    assert not plan(model, replace(machine(), available_bytes=32 * GIB)).notes
    assert "leave only 1.0 GiB" in plan(model, replace(machine(), available_bytes=GIB)).notes[0]


@pytest.mark.parametrize(
    ("options", "context", "kv_tokens"),
    [
        ({}, 8192, 32768),
        ({"kv_tokens": 100}, 112, 112),
        ({"context_length": 50}, 50, 32768),
        ({"kv_tokens": 2}, 16, 16),
    ],
)
def test_context_and_pool_default_from_each_other(model, options, context, kv_tokens):
    planned = plan(model, machine(), **options)
    assert (planned.context_length, planned.kv_tokens) == (context, kv_tokens)


def test_a_pool_that_does_not_fit_is_refused_with_a_size_that_does(model):
    with pytest.raises(PlanError, match=r"GPU 0 is 3\.\d GiB short: it needs .*, 4\.3 GiB of it for KV") as refusal:
        plan(model, machine(2 * GIB), kv_tokens=1_000_000)
    suggested = int(re.search(r"--kv-tokens (\d+)", str(refusal.value))[1])
    assert plan(model, machine(2 * GIB), kv_tokens=suggested).kv_tokens == suggested


def test_the_default_pool_shrinks_to_fit_and_says_so(model):
    roomy = machine(24 * GIB)
    (gpu,) = Planner(model, roomy).memory(plan(model, roomy, kv_tokens=4096)).gpus
    planned = plan(model, machine(gpu.used))
    assert planned.kv_tokens == 4096
    assert "4096 tokens" in planned.notes[0]


@pytest.mark.parametrize(
    ("hardware", "options", "cause"),
    [
        (machine(GIB // 2), {}, "GPU 0 is .* short: .* has 512.0 MiB; it fits with --device cpu$"),
        (machine(memory=GIB), {}, "the host is .* short: .* has 1.0 GiB; use a smaller quant"),
        (machine(), {"device": "cuda"}, "needs an NVIDIA GPU"),
        (machine(), {"context_length": 9000}, "beyond the model's limit of 8192"),
        (machine(), {"layer_split": "1,2"}, "adds up to 3 layers, but the model has 4"),
        (machine(), {"gpu_expert_layers": "2-4"}, "names layer 4, but the last is 3"),
        (replace(machine(8 * GIB), pinned_limit=1 << 20), {}, "pinned memory is .* short.* fits with --chunk-size 128"),
        (machine(), {"numa_nodes": "0-3;99"}, "names CPU 99"),
    ],
)
def test_what_cannot_work_is_refused(model, hardware, options, cause):
    with pytest.raises(PlanError, match=cause):
        plan(model, hardware, **options)
