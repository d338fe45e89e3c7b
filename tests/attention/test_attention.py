"""The contract of `Attention`, on every instruction set and on the GPU."""

import dataclasses

import numpy as np
import psutil
import pytest
import torch

from ktray.attention.cpu import CpuAttention
from ktray.attention.spec import PAGE_SIZE, AttentionLimits, GqaSpec, MlaSpec, Rope
from ktray.messages.step import Batch
from ktray.ops.cpu import CpuOps
from tests.support.blocks import ISAS, cpus, instruction_set

EPS = 1e-6
LIMITS = AttentionLimits(layers=2, pages=48, max_tokens=256, max_sequences=4, context_length=256)
HALF_EPSILON = 2.0**-11  # the relative error of rounding to float16


def rope(size, interleaved=False, magnitude=1.0):
    return Rope(tuple(1e4 ** (-2 * pair / size) for pair in range(size // 2)), interleaved, magnitude)


SPECS = {
    "gqa-64": GqaSpec(4, 2, 64, 0.1, rope(64, interleaved=True)),
    "gqa-128": GqaSpec(8, 1, 128, 128**-0.5, rope(128, magnitude=1.1)),
    "gqa-half-turned": GqaSpec(12, 1, 128, 128**-0.5, rope(64, magnitude=1.1)),
    "mla": MlaSpec(16, 512, 64, 0.04, rope(64, interleaved=True, magnitude=0.9)),
}
CPU_SPECS = {
    "gqa-16": GqaSpec(7, 1, 16, 0.25, rope(16)),
    "gqa-80": GqaSpec(3, 3, 80, 0.1, rope(80)),
    "mla-48": MlaSpec(3, 32, 16, 0.15, rope(16)),
}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
each_cpu_spec = pytest.mark.parametrize("spec", CPU_SPECS.values(), ids=CPU_SPECS)


@pytest.fixture(params=ISAS)
def isa(request):
    with instruction_set(request.param):
        yield


@pytest.fixture(params=[*ISAS, *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-fa2"))])
def build(request):
    if request.param in ISAS:
        with instruction_set(request.param):
            yield on_cpu
        return
    from ktray.attention.flashinfer import FlashInferAttention
    from ktray.ops.cuda import CudaOps

    ops = CudaOps(hopper=request.param == "cuda")
    yield lambda spec: Driver(ops, FlashInferAttention(ops, spec, LIMITS), spec)


def on_cpu(spec, threads=2):
    ops = CpuOps(cpus(threads), shares_cores=True)
    return Driver(ops, CpuAttention(ops, spec, LIMITS), spec)


def inputs(spec, tokens, seed=0):
    """A row holds q, k and v, or each head's two queries and then the latent and its key."""
    if isinstance(spec, GqaSpec):
        columns = (spec.heads + 2 * spec.kv_heads) * spec.head_dim
    else:
        columns = (spec.heads + 1) * (spec.rank + spec.rope_dim)
    return torch.randn(tokens, columns, generator=torch.Generator().manual_seed(seed))


class Driver:
    """Runs steps of up to three sequences, each on its own scattered pages."""

    def __init__(self, ops, attention, spec):
        self.ops, self.attention, self.spec = ops, attention, spec
        self.pages = np.random.default_rng(0).permutation(LIMITS.pages).reshape(3, -1)
        size = spec.head_dim if isinstance(spec, GqaSpec) else spec.rank
        self.norms = torch.rand(2, size, generator=torch.Generator().manual_seed(1)) + 0.5
        self.device_norms = list(self.norms.to(ops.device))

    def prepare(self, spans, captured=False):
        """`spans` maps a sequence to the range of its new tokens."""
        pages = [self.pages[name][: -(-span.stop // PAGE_SIZE)] for name, span in spans.items()]
        arrays = {
            "query_offsets": np.cumsum([0, *map(len, spans.values())]),
            "lengths": [span.stop for span in spans.values()],
            "page_offsets": np.cumsum([0, *map(len, pages)]),
            "pages": np.concatenate(pages),
            "positions": [position for span in spans.values() for position in span],
            "slots": [
                self.pages[name][position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                for name, span in spans.items()
                for position in span
            ],
        }
        self.attention.prepare(Batch(**{key: np.int32(value) for key, value in arrays.items()}), captured)

    def attend(self, x, layer=0, normed=True):
        spec = self.spec
        if isinstance(spec, GqaSpec):
            return self.attention.gqa(layer, x, *(self.device_norms if normed else (None, None)), EPS)
        rows = x.view(len(x), spec.heads + 1, -1)
        q_latent, q_rope = rows[:, :-1].split([spec.rank, spec.rope_dim], dim=-1)
        return self.attention.mla(layer, q_latent, q_rope, rows[:, -1], self.device_norms[0], EPS)

    def run(self, sequences, steps, **options):
        """The results for each sequence, fed in `steps` that map a sequence to its number of new tokens."""
        done, results = [0] * len(sequences), [[] for _ in sequences]
        for step in steps:
            spans = {name: range(done[name], done[name] + count) for name, count in step.items()}
            self.prepare(spans)
            x = torch.cat([sequences[name][span.start : span.stop] for name, span in spans.items()])
            out = self.attend(x.to(self.ops.device), **options).cpu()
            for name, part in zip(step, out.split(list(step.values())), strict=True):
                results[name].append(part)
                done[name] += len(part)
        return [torch.cat(parts) for parts in results]

    def expected(self, x, normed=True):
        """In float64, but for the cache's float16."""
        spec, x = self.spec, x.double()
        if isinstance(spec, GqaSpec):
            q, k, v = x.view(len(x), -1, spec.head_dim).split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
            if normed:
                q, k = rms_norm(q, self.norms[0]), rms_norm(k, self.norms[1])
            return causal(rotate(q, spec.rope), rotate(k, spec.rope), v, spec.scale).flatten(1)
        latent, rotated = x.view(len(x), spec.heads + 1, -1).split([spec.rank, spec.rope_dim], -1)
        rotated, v = rotate(rotated, spec.rope), rms_norm(latent[:, -1:], self.norms[0])
        q, k = torch.cat([latent[:, :-1], rotated[:, :-1]], -1), torch.cat([v, rotated[:, -1:]], -1)
        return causal(q, k, v, spec.scale)

    def check(self, result, expected):
        # Float32 sends about one cached value in 2**12 to the other neighbour in float16, which is 1/64 of a
        # float16 error on average; a short sequence may have a few times its share. The GPU also rounds
        # queries, weights and results to float16.
        assert result.shape == expected.shape
        error = (result.cpu() - expected).abs()
        worst, mean = (2, 1 / 16) if isinstance(self.ops, CpuOps) else (4, 2)
        assert error.max() <= worst * HALF_EPSILON * expected.abs().max()
        assert error.mean() <= mean * HALF_EPSILON * expected.abs().mean()


def rms_norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def rotate(x, rope):
    angles = (torch.arange(len(x))[:, None, None] * torch.tensor(rope.frequencies)).double()
    turns = rope.magnitude * torch.exp(1j * angles)
    x, rest = x.tensor_split([2 * len(rope.frequencies)], -1)
    if rope.interleaved:
        return torch.cat([torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2), rest], -1)
    turned = torch.complex(*x.chunk(2, -1)) * turns
    return torch.cat([turned.real, turned.imag, rest], -1)


def causal(q, k, v, scale):
    k, v = (x.clamp(-65504, 65504).half().double() for x in (k, v))
    grouped = q.view(len(q), k.shape[1], -1, q.shape[-1])
    scores = torch.einsum("thgd,shd->hgts", grouped, k) * scale
    scores += torch.full((len(q), len(q)), -torch.inf).triu(1)
    return torch.einsum("hgts,shd->thgd", scores.softmax(-1), v).flatten(1, 2)


LENGTHS = [150, 35, 3]
MIXED_STEPS = [{0: 70, 1: 16}, {2: 1, 0: 1, 1: 17}, {1: 1, 2: 1, 0: 1}, {0: 77, 2: 1}, {0: 1}, {1: 1}]


def check_mixed_steps(driver):
    sequences = [inputs(driver.spec, length, seed=length) for length in LENGTHS]
    for x, result in zip(sequences, driver.run(sequences, MIXED_STEPS), strict=True):
        driver.check(result, driver.expected(x))


@each_spec
def test_chunks_mixed_with_single_tokens_match_float64(build, spec):
    check_mixed_steps(build(spec))


@each_cpu_spec
def test_the_cpu_takes_any_multiple_of_16_channels(isa, spec):
    check_mixed_steps(on_cpu(spec))


@pytest.mark.parametrize("name", ["gqa-64", "gqa-half-turned"])
def test_queries_and_keys_need_no_norm(build, name):
    driver = build(SPECS[name])
    x = inputs(driver.spec, 40)
    driver.check(driver.run([x], [{0: 39}, {0: 1}], normed=False)[0], driver.expected(x, normed=False))


@each_spec
def test_each_layer_has_its_own_cache(build, spec):
    driver = build(spec)
    layers = [inputs(spec, 21, seed=layer) for layer in range(2)]
    for span in (range(20), range(20, 21)):
        driver.prepare({0: span})
        for layer, x in enumerate(layers):
            result = driver.attend(x[span.start : span.stop].to(driver.ops.device), layer)
            driver.check(result, driver.expected(x)[span.start : span.stop])


@each_spec
def test_what_a_page_held_before_changes_nothing(build, spec):
    driver, x = build(spec), inputs(spec, 19)
    steps = [{0: 18}, {0: 1}]
    fresh = driver.run([x], steps)[0]
    driver.run([inputs(spec, 70, seed=1) * 1e4], [{0: 70}], normed=False)
    assert torch.equal(driver.run([x], steps)[0], fresh)


def test_values_too_large_for_the_cache_saturate(build):
    driver = build(SPECS["gqa-64"])
    x = inputs(driver.spec, 3)
    x[0, -2:] = torch.tensor([1e6, -1e6])
    result = driver.run([x], [{0: 3}])[0]
    assert result[0, -2:].tolist() == [65504, -65504]
    assert result.isfinite().all()


@each_spec
def test_a_replay_follows_sequences_as_they_grow_and_change_places(build, spec):
    driver = build(spec)
    sequences = [inputs(spec, 67, seed=0), inputs(spec, 19, seed=1)]
    expected = [driver.expected(x) for x in sequences]
    driver.run(sequences, [{0: 62, 1: 14}])
    x = torch.empty(2, sequences[0].shape[1], device=driver.ops.device)
    replay = None
    for step in range(5):
        positions = {0: 62 + step, 1: 14 + step} if step % 2 else {1: 14 + step, 0: 62 + step}
        driver.prepare({name: range(at, at + 1) for name, at in positions.items()}, captured=True)
        x.copy_(torch.stack([sequences[name][at] for name, at in positions.items()]))
        if replay is None:
            driver.attend(x)
            replay = driver.ops.capture(lambda: driver.attend(x))
        driver.check(replay(), torch.stack([expected[name][at] for name, at in positions.items()]))


@pytest.mark.parametrize("spec", [SPECS["gqa-64"], *CPU_SPECS.values()], ids=["gqa-64", *CPU_SPECS])
def test_the_cpu_gives_the_same_bits_for_any_chunks_batch_and_threads(isa, spec):
    sequences = [inputs(spec, length, seed=length) for length in LENGTHS]
    whole = on_cpu(spec, threads=1).run(sequences[:1], [{0: 150}])[0]
    assert torch.equal(on_cpu(spec, threads=3).run(sequences, MIXED_STEPS)[0], whole)
    assert torch.equal(on_cpu(spec, threads=1).run(sequences[:1], [{0: 1}] * 150)[0], whole)


def test_the_cpu_refuses_pages_layers_and_tokens_that_it_has_no_room_for():
    driver = on_cpu(SPECS["gqa-64"])
    driver.prepare({0: range(2)})
    with pytest.raises(ValueError, match="layer 2"):
        driver.attend(inputs(driver.spec, 2), layer=2)
    with pytest.raises(ValueError, match="prepared for 2 tokens and given 3"):
        driver.attend(inputs(driver.spec, 3))
    driver.pages[0, 0] = LIMITS.pages
    with pytest.raises(ValueError, match="outside the cache of 48"):
        driver.prepare({0: range(2)})


def test_the_cpu_cache_costs_no_memory_until_it_is_written():
    before = psutil.Process().memory_info().rss
    gibibyte = dataclasses.replace(LIMITS, pages=65536)
    attention = CpuAttention(CpuOps(cpus(1), shares_cores=True), SPECS["gqa-64"], gibibyte)
    assert psutil.Process().memory_info().rss - before < 16 << 20
    del attention
