"""The expanded form of latent attention on a GPU, and the choice between it and the absorbed one."""

import dataclasses
from array import array

import numpy as np
import pytest
import torch

from ktray.attention import workspace
from ktray.attention.forms import FormChooser
from ktray.attention.gpu import GpuAttention
from ktray.attention.spec import AttentionLimits, MlaSpec, pages_for
from ktray.errors import KtrayError
from ktray.messages.step import Chunk
from ktray.models.blocks import MlaBlock
from ktray.models.model import Model
from ktray.ops.cuda import CudaOps
from ktray.stage.batch import make_batch
from ktray.weights.quant import BF16, F16, Q8_0
from tests.attention.contexts import Contexts
from tests.attention.driver import EPS, causal, inputs, project, rope, rotate
from tests.support.blocks import random_weight
from tests.support.oracle import logit_error, random_tokens, tolerance
from tests.support.tiny import tiny_model

HEAD = 128
each_kv_dtype = pytest.mark.parametrize("fp8", [False, True], ids=["float16", "fp8"])


def mla(heads, fp8=False):
    return MlaSpec(heads, 512, 64, 0.07, rope(64, interleaved=True, magnitude=0.9), fp8, (HEAD, HEAD))


def batch_of(shapes):
    """For each sequence, its known tokens and its new ones. Sequence i has the pages from 10000 i."""
    tables = [array("i", range(10000 * i, 10000 * i + pages_for(sum(shape)))) for i, shape in enumerate(shapes)]
    return make_batch([Chunk((0,) * new, known, own, None) for (known, new), own in zip(shapes, tables, strict=True)])


def head_weights(spec, quant):
    size = spec.rank**-0.5
    shapes = (spec.rank, HEAD), (HEAD, spec.rank)
    return [random_weight(quant, spec.heads, *shape, size=size) for shape in shapes]


def check_expanded(gpu, spec, quant, shapes):
    """The oracle takes the absorbed form, in float64."""
    contexts, weights = Contexts(gpu, spec, shapes), head_weights(spec, quant)
    to_latent, from_latent = (torch.from_numpy(weight.to_floats()).double() for weight in weights)
    rows = [inputs(spec, new, seed).view(new, spec.heads + 1, -1) for seed, (_, new) in enumerate(shapes)]
    x = torch.cat(rows).to(gpu.device)
    contexts.fill()
    contexts.prepare_step()
    assert contexts.attention.absorbed_rows() == []
    query, norm = x[:, :-1, -HEAD - spec.rope_dim :], contexts.device_norms[0]
    results = contexts.attention.mla_expanded(0, query, x[:, -1], norm, EPS, *map(gpu.load, weights)).cpu()

    for sequence, (own, result) in enumerate(zip(rows, results.split([*map(len, rows)]), strict=True)):
        known = shapes[sequence][0]
        _, k, v = project(spec, own.flatten(1), start=known)
        q_plain, q_rope = own[:, :-1, -HEAD - spec.rope_dim :].double().tensor_split([HEAD], -1)
        q = torch.cat([torch.einsum("thk,hrk->thr", q_plain, to_latent), rotate(q_rope, spec.rope, known)], -1)
        mixed = causal(q, *contexts.stored(sequence, k, v), spec.scale)
        contexts.check(result, torch.einsum("thr,hvr->thv", mixed, from_latent))


@pytest.fixture
def always_expanded(monkeypatch):
    monkeypatch.setenv("KTRAY_MLA_FORM", "expanded")


@each_kv_dtype
def test_the_expanded_form_matches_float64_across_pieces(gpu, fp8, always_expanded, monkeypatch):
    """The first chunk spans three pieces and two blocks of rows, and the second begins with a piece."""
    monkeypatch.setattr(workspace, "_PIECE_TOKENS", 128)
    check_expanded(gpu, mla(2, fp8), Q8_0, [(120, 150), (128, 3), (0, 1)])


@pytest.mark.slow
@each_kv_dtype
@pytest.mark.parametrize(
    ("heads", "quant", "shapes"),
    [(4, F16, [(4000, 256), (0, 300)]), (128, BF16, [(70, 60)]), (1, Q8_0, [(131000, 17)])],
    ids=["two chunks", "128 heads", "128K"],
)
def test_the_expanded_form_matches_float64_at_real_sizes(gpu, fp8, heads, quant, shapes, always_expanded):
    if gpu.device.type == "cpu" and shapes[0][0] > 100_000:
        pytest.skip("takes minutes in the emulator")
    check_expanded(gpu, mla(heads, fp8), quant, shapes)


def first_attention(model, tokens):
    """The residual stream before the first layer, and what `transformers`' attention adds to it."""
    layer, seen = model.reference.model.layers[0], []
    with (
        layer.input_layernorm.register_forward_pre_hook(lambda _, given: seen.append(given[0][0])),
        layer.self_attn.register_forward_hook(lambda _, given, result: seen.append(result[0][0])),
    ):
        model.logits(tokens)
    return seen


@pytest.mark.parametrize(
    ("form", "fp8"),
    [
        ("gguf-f16", False),
        *(pytest.param(form, True, marks=pytest.mark.slow) for form in ("gguf-quant", "safetensors")),
    ],
)
def test_a_layer_matches_transformers_when_its_steps_mix_the_forms(gpu, form, fp8, monkeypatch):
    monkeypatch.delenv("KTRAY_MLA_FORM", raising=False)
    monkeypatch.setattr(FormChooser, "_pays", lambda _, batch: np.diff(batch.query_offsets) > 8)
    tiny = tiny_model("deepseek_v3", form)
    model, steps = Model(tiny.path), [{0: 2, 1: 20, 2: 3, 3: 1}, {3: 18, 1: 1, 0: 9}, {2: 1, 0: 1}, {1: 12, 2: 10}]
    spec = dataclasses.replace(model.spec.attention, fp8=fp8)
    attention = GpuAttention(gpu, spec, AttentionLimits(1, 12, 32, 4, 48))
    block, done = MlaBlock(model.spec, gpu, model.layer(0)), [0] * 4
    before, added = zip(*(first_attention(tiny, random_tokens(tiny, 33, seed)) for seed in range(4)), strict=True)
    for step in steps:
        spans = {name: slice(done[name], done[name] + count) for name, count in step.items()}
        tables = {name: array("i", range(name, 12, 4)[: pages_for(span.stop)]) for name, span in spans.items()}
        attention.prepare(make_batch([Chunk((0,) * n, done[i], tables[i], None) for i, n in step.items()]), False)
        x, expected = (torch.cat([part[name][span] for name, span in spans.items()]) for part in (before, added))
        residual = x.to(gpu.device, copy=True)
        block(residual, attention, 0)
        error = logit_error((residual.cpu() - x).numpy(), expected.numpy())
        # E4M3 rounds a value by up to a sixteenth, which `transformers` does not.
        assert error < tolerance("cuda", form) + fp8 / 16
        for name, span in spans.items():
            done[name] = span.stop


@pytest.mark.parametrize("multiprocessors", [82, 132])
@pytest.mark.parametrize(
    ("shape", "expands"),
    [
        ((0, 1), False),
        ((130000, 1), False),
        ((130000, 64), False),
        ((0, 256), True),
        ((130000, 256), True),
        ((130000, 4096), True),
    ],
    ids=str,
)
def test_deepseek_expands_for_long_chunks_and_not_for_short_ones(shape, expands, multiprocessors, monkeypatch):
    monkeypatch.delenv("KTRAY_MLA_FORM", raising=False)
    assert bool(FormChooser(mla(128), multiprocessors, flashinfer=False).split(batch_of([shape]))) == expands


def test_a_split_step_has_its_absorbed_sequences_first(monkeypatch):
    monkeypatch.delenv("KTRAY_MLA_FORM", raising=False)
    shapes = [(40, 1), (7, 2), (16, 500), (90, 1), (0, 400)]
    batch = batch_of(shapes)
    split, order = FormChooser(mla(128), 82, flashinfer=False).split(batch), [0, 1, 3, 2, 4]
    assert split.absorbed_rows == [slice(0, 3), slice(503, 504)]
    assert [(each.rows, each.index) for each in split.expanded] == [(slice(3, 503), 3), (slice(504, 904), 4)]
    assert split.batch.lengths.tolist() == [sum(shapes[i]) for i in order]
    assert split.batch.pages[split.batch.page_offsets[:-1]].tolist() == [10000 * i for i in order]
    assert split.batch.positions[split.batch.query_offsets[:-1]].tolist() == [shapes[i][0] for i in order]
    assert np.array_equal(split.batch.slots, batch.slots[np.r_[0:3, 503, 3:503, 504:904]])


def test_the_environment_can_keep_to_the_absorbed_form_and_a_misspelling_is_refused(monkeypatch):
    monkeypatch.setenv("KTRAY_MLA_FORM", "absorbed")
    assert FormChooser(mla(128), 82, flashinfer=False).split(batch_of([(0, 4096)])) is None
    monkeypatch.setenv("KTRAY_MLA_FORM", "expand")
    with pytest.raises(KtrayError, match="'expand'; use absorbed or expanded"):
        FormChooser(mla(128), 82, flashinfer=False)


@pytest.mark.gpu
def test_a_chunk_at_128k_takes_no_more_memory_than_the_first_one_or_than_planned(always_expanded):
    ops, spec, tokens = CudaOps(), mla(128, fp8=True), 256
    limits = AttentionLimits(1, pages_for(131072), tokens, 1, 131072)
    matrices = [*map(ops.load, head_weights(spec, Q8_0))]
    query, kv, norm = (torch.ones(shape, device=ops.device) for shape in ((tokens, 128, 192), (tokens, 576), (512,)))
    before, peaks = torch.cuda.memory_allocated(), []
    attention = GpuAttention(ops, spec, limits)
    for known in (0, limits.context_length - tokens):
        attention.prepare(batch_of([(known, tokens)]), captured=False)
        torch.cuda.reset_peak_memory_stats()
        attention.mla_expanded(0, query, kv, norm, EPS, *matrices)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    torch.cuda.synchronize()
    pages = limits.context_length * spec.cache_bytes_per_token
    assert peaks[1] <= peaks[0] <= pages + workspace.gpu_workspace_bytes(spec, limits)
