"""Limits for round numbers that can be followed by hand, and the work of a real shape."""

from dataclasses import replace

import pytest

from ktray.cli.bench.limits import Limits
from ktray.messages.rates import Rates
from ktray.models.model import Model
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.planner import make_plan
from ktray.planner.work import Work
from ktray.settings import Settings
from tests.support.sparse import write_sparse

# Ten layers of 100 experts of 1 MB: all of them are 1 GB, and a token's ten are 0.1 GB and 0.2e9 operations.
WORK = Work(
    gpus=1,
    chunk_size=1000,
    layer_bytes=800_000_000,
    layer_operations=10**8,
    attention_operations=0,
    head_bytes=200_000_000,
    head_operations=10**7,
    expert_operations=2 * 10**6,
    host_layers=10,
    host_expert_bytes=1e6,
    cached_experts=0,
    gpu_layers=0,
    gpu_expert_bytes=0,
)
CPU = Rates(host_read=10e9, host_operations=100e9)
GPU = replace(CPU, gpu_read=1000e9, gpu_operations=100e12)
STREAMING = replace(GPU, upload=5e9, host_read_with_upload=12.5e9)


def limits(rates, **changes):
    return Limits(rates, replace(WORK, **changes), experts=100, experts_per_token=10)


def milliseconds(limit, tokens):
    return pytest.approx(1000 * tokens / limit.tokens_per_second), limit.bound_by


@pytest.mark.parametrize(
    ("machine", "hit_rate", "expected"),
    [
        (limits(CPU, gpus=0), 0, (100 + 10, "host memory")),
        (limits(GPU), 0, (1 + 10, "host memory")),
        (limits(STREAMING), 0, (1 + 8, "PCIe + host memory")),
        (limits(replace(STREAMING, host_read_with_upload=9e9)), 0, (1 + 10, "host memory")),
        (limits(replace(STREAMING, upload=1e9)), 0, (1 + 100 / 11, "PCIe + host memory")),
        (limits(GPU), 0.75, (1 + 2.5, "host memory")),
        (limits(STREAMING), 1, (1 + 0.1, "GPU memory")),
        (limits(GPU, host_layers=0, gpu_layers=10, gpu_expert_bytes=1e6), 0, (1 + 0.1, "GPU memory")),
    ],
)
def test_a_token_waits_for_the_stage_and_then_for_its_experts(machine, hit_rate, expected):
    assert milliseconds(machine.decode(1, 10, hit_rate, batches=1), 1) == expected


def test_a_batch_reads_its_distinct_experts_once():
    assert milliseconds(limits(GPU).decode(8, 50, 0, batches=1), 8) == (1 + 50, "host memory")


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (limits(CPU, gpus=0), (1000 + 20 + 2000, "CPU arithmetic")),
        (limits(GPU), (1 + 0.2 + 2000, "CPU arithmetic")),
        (limits(STREAMING), (1 / (1 / 200 + 1 / 2000), "PCIe + CPU arithmetic")),
        (limits(STREAMING, cached_experts=50), (1 / (1 / 100 + 1 / 1000), "PCIe + CPU arithmetic")),
        (limits(STREAMING, cached_experts=100), (1 + 0.2 + 2, "GPU arithmetic")),
        (limits(STREAMING, chunk_size=500), (2 / (1 / 200 + 1 / 1000), "PCIe + CPU arithmetic")),
    ],
)
def test_a_prompt_reads_every_expert_for_each_chunk(machine, expected):
    assert milliseconds(machine.prefill(1000), 1000) == expected


@pytest.mark.parametrize("chunk_size", [1000, 300])
def test_attention_grows_with_the_square_of_the_prompt(chunk_size):
    arithmetic = Rates(gpu_operations=1e9)
    machine = limits(arithmetic, chunk_size=chunk_size, layer_operations=0, head_operations=0, attention_operations=2)

    assert milliseconds(machine.prefill(1000), 1000) == (1000 * 1001 / 1e6, "GPU arithmetic")


@pytest.mark.parametrize(("hit_rate", "batches", "expected"), [(1, 1, 1.1), (1, 2, 0.55), (1, 4, 0.55), (0, 2, 10)])
def test_gpus_overlap_on_different_batches_but_share_the_host(hit_rate, batches, expected):
    assert milliseconds(limits(GPU, gpus=2).decode(1, 10, hit_rate, batches), 1)[0] == expected


def test_there_is_no_limit_where_nothing_was_measured():
    assert limits(Rates()).prefill(8) is limits(Rates()).decode(1, 10, 0, 1) is None


def test_the_work_of_qwen3_235b_is_that_of_22_billion_active_weights(tmp_path):
    path = write_sparse(tmp_path, "Qwen3-235B-A22B-Q4_K_M")
    model, machine = Model(path), Hardware((tuple(range(16)),), 512 << 30, (Gpu("GPU-0", "Test card", 24 << 30),))
    plan = make_plan(Settings(model="any", gpu_expert_layers="0-1", gpu_expert_cache="0"), model, machine)

    work = Work.of(replace(plan, stages=(replace(plan.stages[0], cached_experts=5),)))

    assert (work.gpus, work.gpu_layers, work.host_layers, work.cached_experts) == (1, 2, 92, 5)
    embedding = model.spec.vocab_size * model.spec.hidden
    active = embedding + (work.layer_operations + work.head_operations + 94 * 8 * work.expert_operations) / 2
    assert round(active / 1e9) == 22
    experts = 128 * (92 * work.host_expert_bytes + 2 * work.gpu_expert_bytes)
    stored = sum(weight.nbytes for weight in model.checkpoint.tensors.values())
    assert model.embedding().nbytes + work.layer_bytes + work.head_bytes + experts == pytest.approx(stored)
