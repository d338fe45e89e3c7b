"""Attention's plans and buffers on a GPU, at the edges of a stage's limits."""

import dataclasses
from array import array

import numpy as np
import pytest
import torch

from ktray.attention import flashinfer_build
from ktray.attention.gpu import GpuAttention
from ktray.attention.spec import PAGE_SIZE, AttentionLimits, GqaSpec, MlaSpec, Rope
from ktray.attention.workspace import check_supported, gpu_workspace_bytes
from ktray.errors import PlanError
from ktray.messages.step import Batch, Chunk
from ktray.ops.cuda import CudaOps
from ktray.stage.batch import make_batch


def rope(size):
    return Rope(tuple(1e4 ** (-2 * pair / size) for pair in range(size // 2)), interleaved=False)


def gqa(heads, kv_heads, size):
    return GqaSpec(heads, kv_heads, size, size**-0.5, rope(size))


def mla(heads):
    return MlaSpec(heads, 512, 64, 0.07, rope(64))


def name_of(value):
    return f"{type(value).__name__}{value.heads}{'-fp8' * value.fp8}" if dataclasses.is_dataclass(value) else None


LARGE = AttentionLimits(layers=1, pages=1, max_tokens=4096, max_sequences=64, context_length=131072)

each_kind = pytest.mark.parametrize(
    ("spec", "hopper"),
    [(gqa(64, 4, 128), True), (gqa(7, 1, 64), True), (gqa(8, 8, 64), True)]
    + [(mla(heads), hopper) for heads in (16, 20, 128) for hopper in (True, False)]
    + [(dataclasses.replace(spec, fp8=True), False) for spec in (gqa(64, 4, 128), mla(128))],
    ids=name_of,
)


def batch_on_page_zero(counts, lengths):
    """Every page of every sequence is page 0, so a pool of one page holds contexts of any length."""
    page_counts = [-(-length // PAGE_SIZE) for length in lengths]
    positions = np.concatenate([np.arange(n - count, n) for count, n in zip(counts, lengths, strict=True)])
    arrays = (
        np.cumsum([0, *counts]),
        lengths,
        np.cumsum([0, *page_counts]),
        np.zeros(sum(page_counts)),
        positions,
        positions % PAGE_SIZE,
    )
    return Batch(*(np.asarray(array, np.int32) for array in arrays))


def attend_evenly(attention, spec, x):
    """Queries and keys are zero, so the result is the mean of the cached values. `x` is from `inputs`."""
    if isinstance(spec, GqaSpec):
        return attention.gqa(0, x[0], None, None, 1e-6)
    return attention.mla(0, *x, 0.0)


def inputs(spec, values, device):
    """For tokens whose cached value is +1 or -1 in every channel, as `values` says."""
    tokens, signs = len(values), torch.tensor(values, dtype=torch.float32)[:, None]
    if isinstance(spec, GqaSpec):
        qkv = torch.zeros(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        qkv[:, -spec.kv_heads * spec.head_dim :] = signs
        return [qkv.to(device)]
    queries = torch.zeros(tokens, spec.heads, 576).to(device)
    return [
        queries[..., :512],
        queries[..., 512:],
        signs.repeat(1, 576).to(device),
        torch.ones(512).to(device),
    ]


@pytest.mark.parametrize(
    ("spec", "message"), [(gqa(8, 2, 80), "size 80"), (dataclasses.replace(mla(16), rank=256), r"256 \+ 64")]
)
def test_what_a_gpu_cannot_do_is_refused_with_the_numbers(spec, message):
    with pytest.raises(PlanError, match=message):
        check_supported(spec)


def test_the_workspace_of_qwen3_30b_is_small():
    assert gpu_workspace_bytes(gqa(32, 4, 128), LARGE) < 100 << 20


@pytest.mark.gpu
def test_hopper_uses_flashinfer_for_latent_attention_unless_no_compiler_works(monkeypatch):
    ops, limits = CudaOps(), dataclasses.replace(LARGE, max_tokens=16, max_sequences=1)
    attention = GpuAttention(ops, mla(16), limits)
    assert (attention.uses_flashinfer, attention.notes) == (ops.hopper, [])

    monkeypatch.setenv("CC", "/nowhere/gcc")
    monkeypatch.setattr(flashinfer_build, "load_mla", flashinfer_build.load_mla.__wrapped__)
    attention = GpuAttention(ops, mla(16), limits)
    assert ["does not work here" in note for note in attention.notes] == [True] * ops.hopper
    attention.prepare(batch_on_page_zero([2], [2]), captured=False)
    result = attend_evenly(attention, mla(16), inputs(mla(16), [1, -1], ops.device)).cpu()
    assert result[:, 0, 0].tolist() == [1, 0]


@pytest.mark.gpu
@each_kind
def test_the_most_demanding_steps_can_be_planned_within_the_promised_memory(spec, hopper):
    ops = CudaOps(hopper)
    before = torch.cuda.memory_allocated()
    attention = GpuAttention(ops, spec, LARGE)
    longest = LARGE.context_length
    for sequences in (1, 2, 3, 33, 64):
        for length in (1, 129, longest):
            attention.prepare(batch_on_page_zero([1] * sequences, [length] * sequences), captured=True)
        for tokens in (64, 100, 256, 1000, 4096):
            counts = [tokens - sequences + 1] + [1] * (sequences - 1)
            for lengths in (counts, [longest] * sequences, [*counts[:-1], longest]):
                attention.prepare(batch_on_page_zero(counts, lengths), captured=False)
    pages = PAGE_SIZE * spec.cache_bytes_per_token
    assert torch.cuda.memory_allocated() - before <= pages + gpu_workspace_bytes(spec, LARGE)


@pytest.mark.gpu
@each_kind
def test_graphs_captured_at_length_one_replay_at_any_length(spec, hopper):
    ops = CudaOps(hopper)
    attention = GpuAttention(ops, spec, dataclasses.replace(LARGE, max_tokens=16, max_sequences=3))
    page = np.array([1] * 12 + [-1] * 4)
    replays, buffers = {}, {}
    for n in (3, 2, 1):
        buffers[n] = x = inputs(spec, [1] * n, ops.device)
        attention.prepare(batch_on_page_zero([1] * n, [1] * n), captured=True)
        attend_evenly(attention, spec, x)
        replays[n] = ops.capture(lambda x=x: attend_evenly(attention, spec, x))
    attention.prepare(batch_on_page_zero([16], [16]), captured=False)
    attend_evenly(attention, spec, inputs(spec, page, ops.device))

    # Each new token lands on a slot that already holds +1.
    for lengths in ([17], [5001, 1, 33], [131, 20001], [1]):
        attention.prepare(batch_on_page_zero([1] * len(lengths), lengths), captured=True)
        result = replays[len(lengths)]().cpu().flatten(1).float()
        means = torch.tensor([np.resize(page, length).mean() for length in lengths], dtype=torch.float32)
        torch.testing.assert_close(result, means[:, None].expand_as(result), rtol=0, atol=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 2, 128), (12, 1, 64), (2, 2, 256)], ids=str)
def test_a_captured_step_agrees_with_an_uncaptured_one_however_its_contexts_are_shared_out(shape):
    spec, ops = gqa(*shape), CudaOps()
    lengths = np.array([1, 16, 17, 320, 321, 1000])
    page_counts = -(-lengths // PAGE_SIZE)
    pages = np.split(np.random.default_rng(0).permutation(page_counts.sum()), page_counts.cumsum()[:-1])
    limits = AttentionLimits(1, int(page_counts.sum()), int(lengths.sum()), len(lengths), 1024)
    attention = GpuAttention(ops, spec, limits)
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(limits.max_tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, generator=generator)
    norms = (torch.rand(2, spec.head_dim, generator=generator) + 1).to(ops.device)

    def attend(x, starts, captured):
        spans = zip(starts.tolist(), lengths.tolist(), pages, strict=True)
        chunks = [Chunk((0,) * (end - start), start, array("i", own.tolist()), None) for start, end, own in spans]
        attention.prepare(make_batch(chunks), captured)
        return attention.gqa(0, x.to(ops.device), *norms, 1e-6).cpu().float()

    last = lengths.cumsum() - 1
    attend(qkv, 0 * lengths, captured=False)
    for step in (qkv[last].roll(1, 0), -qkv[last]):  # neither is in the cache yet
        result = attend(step, lengths - 1, captured=True)
        errors = (result - (expected := attend(step, lengths - 1, captured=False))).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 2**-10  # both sides round to float16 a few times


@pytest.mark.gpu
@each_kind
def test_values_that_a_finished_sequence_left_behind_do_no_harm(spec, hopper):
    ops = CudaOps(hopper)
    attention = GpuAttention(ops, spec, dataclasses.replace(LARGE, max_tokens=16, max_sequences=1))
    attention.prepare(batch_on_page_zero([16], [16]), captured=False)
    attend_evenly(attention, spec, inputs(spec, [np.nan, np.inf, -np.inf, 1e30] * 4, ops.device))
    attention.prepare(batch_on_page_zero([1], [1]), captured=False)
    result = attend_evenly(attention, spec, inputs(spec, [1], ops.device)).cpu()
    torch.testing.assert_close(result, torch.ones_like(result), rtol=0, atol=1e-3)
