"""The CPU's routed experts, on every instruction set."""

import gc
import os

import numpy as np
import pytest

from ktray.experts.kernel import ExpertKernel
from ktray.weights.quant import BF16, F16, F32, FP8, IQ1_S, IQ2_XXS, MXFP4, Q4_K, Q6_K, Q8_0
from tests.support.blocks import ISAS, cpus, fenced, instruction_set, int8_variance, random_weight

HIDDEN, WIDTH, EXPERTS, TOP_K, MAX_TOKENS = 256, 512, 5, 3, 600
TYPES = [(F32, F32, F32), (BF16, BF16, BF16), (Q4_K, Q4_K, Q6_K), (Q8_0, Q6_K, F16), (F16, Q4_K, Q8_0)]
TYPES += [(IQ1_S, MXFP4, FP8), (FP8, IQ2_XXS, IQ1_S)]
each_mix = pytest.mark.parametrize("types", TYPES, ids=lambda types: "-".join(quant.name for quant in types))


@pytest.fixture(params=ISAS)
def isa(request):
    with instruction_set(request.param):
        yield


def random_layer(types, seed=0):
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    return [
        [fenced(random_weight(quant, *shape, seed=100 * seed + 10 * kind + e, size=0.06)) for e in range(EXPERTS)]
        for kind, (quant, shape) in enumerate(zip(types, shapes, strict=True))
    ]


def random_tokens(count):
    rng = np.random.default_rng(count)
    ids = rng.permuted(np.tile(np.arange(EXPERTS, dtype=np.int32), (count, 1)), axis=1)[:, :TOP_K]
    return rng.standard_normal((count, HIDDEN), np.float32), ids, rng.random((count, TOP_K), np.float32)


def kernel_of(*layers, threads=2):
    kernel = ExpertKernel(cpus(threads), True, HIDDEN, TOP_K, MAX_TOKENS)
    for number, layer in enumerate(layers):
        kernel.add_layer(number, *layer)
    return kernel


def assert_matches_float64(result, layer, x, ids, weights):
    """Within six standard deviations of the noise that int8 activations add, and float32's rounding."""
    expected, variance = np.zeros((2, *x.shape))
    for expert, stored in enumerate(zip(*layer, strict=True)):
        gate, up, down = (weight.to_floats().astype(np.float64).T for weight in stored)
        g, u = x @ gate, x @ up
        sigmoid = 1 / (1 + np.exp(-g))
        inner = g * sigmoid * u
        inner_variance = (
            (int8_variance(x, stored[0].type) @ gate**2) * (sigmoid * (1 + g * (1 - sigmoid)) * u) ** 2
            + (int8_variance(x, stored[1].type) @ up**2) * (g * sigmoid) ** 2
            + int8_variance(inner, stored[2].type)
        )
        share = (weights * (ids == expert)).sum(1, keepdims=True)
        expected += share * (inner @ down)
        variance += share**2 * (inner_variance @ down**2)
    tolerance = 6 * np.sqrt(variance) + 32 * 2.0**-24 * abs(expected).max()
    assert (abs(result - expected) / tolerance).max() <= 1


@each_mix
@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_match_float64(isa, types, tokens):
    layer, batch = random_layer(types), random_tokens(tokens)
    assert_matches_float64(kernel_of(layer).run(0, *batch), layer, *batch)


@each_mix
def test_a_token_has_the_same_bits_for_any_batch_and_threads(isa, types):
    layer, batch = random_layer(types), random_tokens(MAX_TOKENS)
    together, alone = kernel_of(layer, threads=5).run(0, *batch), kernel_of(layer, threads=1)
    for part in (slice(0, 1), slice(5, 8), slice(100, 119), slice(599, 600)):
        np.testing.assert_array_equal(alone.run(0, *(array[part] for array in batch)), together[part])


def test_layers_keep_their_own_weights_and_types(isa):
    kernel = kernel_of(*(random_layer(types, seed) for seed, types in enumerate(TYPES)))
    gc.collect()
    batch = random_tokens(2)
    for seed, types in enumerate(TYPES):
        assert_matches_float64(kernel.run(seed, *batch), random_layer(types, seed), *batch)


@pytest.mark.parametrize("types", TYPES[1:3], ids=["float", "quantised"])
@pytest.mark.parametrize("tokens", [1, 21])
def test_uneven_slices_of_the_experts_add_up_to_the_whole(isa, types, tokens):
    gate, up, down = whole = random_layer(types)
    cuts, batch = [256, 0, 512, 256, 0], random_tokens(tokens)
    total = 0
    for spans in ([(0, cut) for cut in cuts], [(cut, WIDTH) for cut in cuts]):
        shard = [
            [gate[e][start:stop] for e, (start, stop) in enumerate(spans)],
            [up[e][start:stop] for e, (start, stop) in enumerate(spans)],
            [down[e].columns(start, stop) for e, (start, stop) in enumerate(spans)],
        ]
        total += kernel_of(shard).run(0, *batch)
    expected = kernel_of(whole).run(0, *batch)
    np.testing.assert_allclose(total, expected, rtol=0, atol=16 * 2.0**-24 * abs(expected).max())


def test_the_result_is_overwritten_and_only_experts_that_were_read_are_counted():
    gate, up, down = random_layer(TYPES[2])
    gate[0], up[0], down[0] = gate[0][:0], up[0][:0], down[0].columns(0, 0)
    kernel, (x, _, weights) = kernel_of([gate, up, down]), random_tokens(2)
    out = np.full_like(x, np.nan)
    assert kernel.native.run(0, x, np.int32([[0, 1, 4], [4, 1, 2]]), weights, out) == 3
    assert np.isfinite(out).all()
    assert kernel.native.run(0, x, np.zeros((2, TOP_K), np.int32), weights, out) == 0
    assert not out.any()


@pytest.mark.parametrize("share", [0.1, 0.9, 1.0])
def test_choices_that_are_computed_elsewhere_add_nothing(isa, share):
    kernel, (x, ids, weights) = kernel_of(random_layer(TYPES[2])), random_tokens(100)
    elsewhere = np.random.default_rng(0).random(ids.shape) < share
    expected, out = kernel.run(0, x, ids, weights * ~elsewhere), np.full_like(x, np.nan)
    read = kernel.native.run(0, x, np.where(elsewhere, -1, ids), weights, out)
    np.testing.assert_array_equal(out, expected)
    assert read == len(np.unique(ids[~elsewhere]))


def test_measuring_bandwidth_stays_inside_the_weights_and_leaves_the_caller_unpinned(isa):
    gate, up, down = random_layer(TYPES[2])
    gate[0], up[0], down[0] = gate[0][256:], up[0][256:], down[0].columns(256, 512)
    allowed = os.sched_getaffinity(0)
    assert kernel_of([gate, up, down]).read_bandwidth(0.02) > 0
    assert os.sched_getaffinity(0) == allowed
    with pytest.raises(ValueError, match="no experts to read"):
        kernel_of().read_bandwidth(0.02)


def test_bad_calls_are_refused_by_name():
    gate, up, down = layer = random_layer(TYPES[2])
    kernel, (x, ids, weights) = kernel_of(layer), random_tokens(2)
    with pytest.raises(ValueError, match="no experts for layer 7"):
        kernel.run(7, x, ids, weights)
    for bad in (-2, EXPERTS):
        with pytest.raises(ValueError, match=f"expert {bad} was chosen, but the layer has 5"):
            kernel.run(0, x, np.full_like(ids, bad), weights)
    with pytest.raises(ValueError, match="601 tokens, but the experts have room for 600"):
        kernel.run(0, *random_tokens(MAX_TOKENS + 1))
    with pytest.raises(ValueError, match=r"must be \[tokens, 256\]"):
        kernel.run(0, x[:, :128], ids, weights)
    with pytest.raises(ValueError, match=r"must be \[width, 256\]"):
        kernel.add_layer(1, down, up, gate)
    assert_matches_float64(kernel.run(0, x, ids, weights), layer, x, ids, weights)
