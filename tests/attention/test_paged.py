"""The GPU's own kernels for paged attention, where contexts are long enough to be shared out among blocks."""

import dataclasses

import numpy as np
import pytest
import torch

from ktray.attention import workspace
from ktray.attention.paged import PagedAttention
from ktray.attention.spec import AttentionLimits, GqaSpec, MlaSpec
from ktray.attention.step_buffers import StepBuffers
from ktray.messages.step import Batch
from tests.attention.contexts import Contexts
from tests.attention.driver import causal, inputs, project, rope
from tests.support.emulator import emulated_gpu


def gqa(heads, kv_heads, size):
    return GqaSpec(heads, kv_heads, size, size**-0.5, rope(size))


def mla(heads):
    return MlaSpec(heads, 512, 64, 0.04, rope(64, interleaved=True))


def name_of(value):
    if isinstance(value, GqaSpec):
        return f"gqa-{value.heads}x{value.head_dim}"
    return f"mla-{value.heads}" if isinstance(value, MlaSpec) else None


each_kv_dtype = pytest.mark.parametrize("fp8", [False, True], ids=["float16", "fp8"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check_step(contexts, attend):
    """`attend` takes the inputs of all new tokens."""
    spec = contexts.spec
    new = [inputs(spec, count, seed, known) for seed, (known, count) in enumerate(contexts.shapes)]
    results = attend(torch.cat(new).to(contexts.ops.device)).cpu().split([*map(len, new)])
    for sequence, (x, result) in enumerate(zip(new, results, strict=True)):
        q, k, v = project(spec, x, start=contexts.shapes[sequence][0])
        expected = causal(q, *contexts.stored(sequence, k, v), spec.scale)
        contexts.check(result.flatten(1), expected.flatten(1))


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        (gqa(7, 1, 64), [(700, 11), (0, 1), (1500, 1), (33, 20)]),
        (mla(20), [(600, 5), (0, 2), (900, 1)]),
        slow(gqa(4, 2, 256), [(0, 130), (3000, 1)]),
        slow(gqa(32, 4, 128), [(4000, 17), (63, 1), (64, 1), (2049, 1)]),
        slow(gqa(2, 2, 64), [(0, 200)]),  # the first rows see nothing of the later shares
        slow(mla(128), [(2500, 1), (130, 3)]),
        slow(mla(4), [(131071, 1)]),
    ],
    ids=name_of,
)
@each_kv_dtype
def test_chunks_and_single_tokens_after_long_contexts_match_float64(gpu, spec, shapes, fp8):
    contexts = Contexts(gpu, dataclasses.replace(spec, fp8=fp8), shapes)
    contexts.fill()
    contexts.prepare_step()
    check_step(contexts, contexts.attend)


@pytest.mark.parametrize(
    ("spec", "lengths"),
    [(gqa(7, 1, 64), [2000, 0, 130]), (mla(20), [17, 1000]), slow(gqa(32, 4, 128), [9000]), slow(mla(128), [5000])],
    ids=name_of,
)
@each_kv_dtype
def test_a_graph_captured_at_length_one_replays_at_any_length(gpu, spec, lengths, fp8):
    spec = dataclasses.replace(spec, fp8=fp8)
    contexts = Contexts(gpu, spec, [(length, 1) for length in lengths])
    x = inputs(spec, len(lengths)).to(gpu.device)
    contexts.prepare_step(starts=[0] * len(lengths), captured=True)
    contexts.attend(x).cpu()
    replay = gpu.capture(lambda: contexts.attend(x))
    contexts.fill()
    contexts.prepare_step(captured=True)

    def attend(new):
        x.copy_(new)
        return replay()

    check_step(contexts, attend)


@pytest.mark.parametrize("multiprocessors", [28, 82, 132])
@pytest.mark.parametrize("spec", [gqa(7, 1, 64), gqa(64, 8, 128), gqa(32, 32, 256), mla(20), mla(128)], ids=name_of)
@each_kv_dtype
def test_no_step_overruns_the_partial_results_or_a_graphs_grids(spec, multiprocessors, fp8):
    spec = dataclasses.replace(spec, fp8=fp8)
    limits = AttentionLimits(layers=1, pages=1, max_tokens=4096, max_sequences=64, context_length=16)
    room, rng = workspace.partial_result_bytes(spec, multiprocessors), np.random.default_rng(0)
    part_bytes = spec.heads * (2 * (spec.head_dim if isinstance(spec, GqaSpec) else spec.rank) + 4)
    with emulated_gpu(multiprocessors) as ops:
        step = StepBuffers(spec, limits, ops.device)
        attention = PagedAttention(spec, step, torch.empty(room, dtype=torch.uint8), multiprocessors)
    fullest = 0
    for captured in [True, False] * 300:
        sequences = int(2 ** rng.uniform(0, 6))
        tokens = np.int32(2 ** rng.uniform(0, 0 if captured else 6, sequences))
        lengths = tokens + np.int32(2 ** rng.uniform(0, 20, sequences)) - 1
        attention.plan(Batch(np.cumsum([0, *tokens]), lengths, *[None] * 4), sequences, captured)
        blocks, merged, parts = step.host["totals"].view(3, -1)[:, sequences].tolist()
        assert blocks <= attention._blocks
        assert merged <= attention._merged_tokens
        fullest = max(fullest, parts * part_bytes)
    assert 0 < fullest <= room


def test_head_counts_and_chunks_that_flashinfer_cannot_take_are_left_to_these_kernels():
    limits = AttentionLimits(layers=1, pages=1, max_tokens=4096, max_sequences=1, context_length=16384)
    assert workspace.suits_flashinfer(mla(128), limits)
    assert not workspace.suits_flashinfer(mla(20), limits)
    assert not workspace.suits_flashinfer(mla(128), dataclasses.replace(limits, max_tokens=16384))
