"""The contract of `Ops`, on every instruction set and on the GPU."""

import numpy as np
import pytest
import torch

from ktray.messages.generation import Sampling
from ktray.ops.cpu import CpuOps
from ktray.ops.routing import Routing
from ktray.weights.quant import BF16, F32, FP8, Q4_K, Q6_K, Q8_0, QUANT_TYPES
from ktray.weights.weight import Weight
from tests.support.blocks import ISAS, cpus, instruction_set, int8_variance, random_weight

EPSILON = 2.0**-24  # the relative error of one float32 operation
each_type = pytest.mark.parametrize("quant", QUANT_TYPES.values(), ids=QUANT_TYPES)


@pytest.fixture(scope="module", params=[*ISAS, pytest.param("cuda", marks=pytest.mark.gpu)])
def ops(request):
    if request.param != "cuda":
        with instruction_set(request.param):
            yield CpuOps(cpus(2), shares_cores=True)
        return
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    from ktray.ops.cuda import CudaOps

    yield CudaOps()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def exact_in_int8(*shape):
    """Activations that neither int8 nor bfloat16 changes, which leaves only a kernel's own rounding."""
    codes = np.random.default_rng(shape).integers(-127, 128, shape)
    codes[..., 5::32] = -127
    return (codes / 64).astype(np.float32)


def put(ops, array):
    return torch.tensor(array, device=ops.device)


def put_strided(ops, array):
    """As a slice of wider rows, whose other columns must not be read."""
    wide = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(4, 8)], constant_values=np.nan)
    return put(ops, wide)[..., 4:-8]


def get(tensor):
    return tensor.cpu().numpy()


def int16_variance(x, quant):
    """What the GPU adds for a few tokens: each 16 values have steps of at most 2**-14 of their largest."""
    if quant.is_float or quant == FP8:
        return np.zeros(x.shape)
    return np.repeat((abs(x).reshape(*x.shape[:-1], -1, 16).max(-1) * 2.0**-14) ** 2 / 12, 16, axis=-1)


def product(ops, x, weight, exact_input=False):
    """The float64 product, and how far from it this device may be."""

    def times(a, b):
        return a @ b.T if b.ndim == 2 else np.einsum("thc,hrc->thr", a, b)

    x, w = x.astype(np.float64), weight.to_floats().astype(np.float64)
    variance = 0.0
    if not isinstance(ops, CpuOps):
        from ktray.ops.cuda_linear import MAX_GEMV_TOKENS

        if weight.type != F32 and len(x) > MAX_GEMV_TOKENS:
            variance = times(x**2, w**2) * 2 * 2.0**-16 / 3  # both factors rounded to bfloat16
        elif not exact_input:
            variance = times(int16_variance(x, weight.type), w**2)
    elif not exact_input:
        variance = times(int8_variance(x, weight.type), w**2)
    return times(x, w), 6 * np.sqrt(variance) + 8 * EPSILON * times(abs(x), abs(w))


def assert_within(result, expected, tolerance):
    assert result.shape == expected.shape
    assert (abs(get(result) - expected) / tolerance).max() <= 1


@each_type
def test_embedding_gives_the_dequantised_rows(ops, quant):
    table = random_weight(quant, 37, 512)
    tokens = np.array([36, 0, 7, 7, 20], np.int32)
    rows = ops.embed(ops.load(table), put(ops, tokens), 12.0)
    expected = table.to_floats()[tokens] * 12.0
    assert_within(rows, expected, 4 * EPSILON * abs(expected).max())


@each_type
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 9, 33, 200])
def test_linear_matches_the_dequantised_product(ops, quant, tokens):
    weight = random_weight(quant, 77, 768)
    x = exact_in_int8(tokens, 768)
    result = ops.linear(put_strided(ops, x), [ops.load(weight)])
    assert result.is_contiguous()
    assert_within(result, *product(ops, x, weight, exact_input=True))


@each_type
@pytest.mark.parametrize("tokens", [1, 33])
def test_linear_rounds_activations_no_more_than_its_format_must(ops, quant, tokens):
    weight = random_weight(quant, 64, 512)
    x = normal(tokens, 512) * np.repeat(np.float32([1, 30]), 256)
    assert_within(ops.linear(put(ops, x), [ops.load(weight)]), *product(ops, x, weight))


@each_type
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (5, 3), (129, 11)])
@pytest.mark.parametrize("tokens", [1, 15])
def test_linear_takes_any_number_of_rows_and_blocks(ops, quant, rows, blocks, tokens):
    columns = blocks * max(quant.block_size, 32)
    weight = random_weight(quant, rows, columns)
    x = exact_in_int8(tokens, columns)
    result = ops.linear(put(ops, x), [ops.load(weight)])
    assert_within(result, *product(ops, x, weight, exact_input=True))


@pytest.mark.parametrize("tokens", [1, 3, 33])
def test_linear_puts_weights_of_different_types_side_by_side(ops, tokens):
    shapes = {Q4_K: 96, BF16: 33, Q6_K: 16, F32: 7, Q8_0: 40}
    weights = [random_weight(quant, rows, 256) for quant, rows in shapes.items()]
    x = exact_in_int8(tokens, 256)
    result = ops.linear(put(ops, x), [ops.load(weight) for weight in weights])
    parts = [product(ops, x, weight, exact_input=True) for weight in weights]
    assert_within(result, *np.concatenate(parts, axis=-1))


@each_type
def test_linear_reads_a_slice_of_a_weight(ops, quant):
    weight = random_weight(quant, 70, 1024)[3:68].columns(256, 768)
    x = exact_in_int8(2, 512)
    result = ops.linear(put(ops, x), [ops.load(weight)])
    assert_within(result, *product(ops, x, weight, exact_input=True))


@pytest.mark.parametrize("quant", [BF16, Q4_K], ids=lambda quant: quant.name)
@pytest.mark.parametrize("tokens", [1, 9, 200])
def test_linear_add_adds_a_multiple_of_the_product(ops, quant, tokens):
    weight = random_weight(quant, 68, 256)
    x, before = exact_in_int8(tokens, 256), normal(tokens, 68)
    residual = put(ops, before)
    ops.linear_add(put(ops, x), ops.load(weight), residual, 0.22)
    expected, tolerance = product(ops, x, weight, exact_input=True)
    assert_within(residual, before + 0.22 * expected, 0.22 * tolerance + 2 * EPSILON * abs(before))


@each_type
@pytest.mark.parametrize("tokens", [1, 3, 33])
def test_head_linear_gives_each_head_its_own_matrix(ops, quant, tokens):
    weight = random_weight(quant, 5, 64, 256)[:, 16:52]
    x = exact_in_int8(tokens, 5, 256)
    result = ops.head_linear(put_strided(ops, x), ops.load(weight))
    assert_within(result, *product(ops, x, weight, exact_input=True))


@pytest.mark.parametrize("shape", [(1, 32), (3, 100), (40, 1024), (2, 7168)])
def test_rms_norm_matches_float64(ops, shape):
    x, weight = normal(*shape) * 0.01, normal(shape[1])
    expected = x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + 1e-5) * weight
    result = ops.rms_norm(put_strided(ops, x), put(ops, weight), 1e-5)
    assert_within(result, expected, 16 * EPSILON * abs(expected))


@pytest.mark.parametrize("quant", [F32, BF16, Q4_K], ids=lambda quant: quant.name)
@pytest.mark.parametrize(("tokens", "columns"), [(1, 256), (1, 7168), (3, 2304), (11, 1536), (40, 4352)])
def test_a_norm_may_come_before_a_product(ops, quant, tokens, columns):
    weight, norm = random_weight(quant, 37, columns), normal(columns)
    x = normal(tokens, columns) * np.geomspace(0.003, 30, tokens, dtype=np.float32)[:, None]
    normalised = x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + 1e-5) * norm
    result = ops.norm_linear(put_strided(ops, x), put(ops, norm), 1e-5, [ops.load(weight)])
    assert_within(result, *product(ops, normalised, weight))


def swiglu(ops, x, openness=None):
    """By itself, since a product with the identity changes nothing."""
    columns = x.shape[1] // 2
    result = torch.zeros(len(x), columns, device=ops.device)
    ops.swiglu_linear_add(x, openness, ops.load(Weight.from_floats(np.eye(columns, dtype=np.float32))), result, 1.0)
    return result


@pytest.mark.parametrize("quant", [BF16, Q4_K], ids=lambda quant: quant.name)
@pytest.mark.parametrize(("tokens", "columns"), [(1, 4352), (6, 1280), (40, 4352)])
def test_a_gate_may_come_before_a_product(ops, quant, tokens, columns):
    weight, before = random_weight(quant, 36, columns), normal(tokens, 36)
    x, openness, residual = normal(tokens, 2 * columns), normal(tokens, 1), put(ops, before)
    gate, up = np.split(x.astype(np.float64), 2, axis=1)
    ops.swiglu_linear_add(put_strided(ops, x), put(ops, openness), ops.load(weight), residual, 0.5)
    expected, tolerance = product(ops, gate / (1 + np.exp(-gate)) * up / (1 + np.exp(-openness)), weight)
    assert_within(residual, before + 0.5 * expected, 0.5 * tolerance + 2 * EPSILON * abs(before))


@pytest.mark.parametrize("shape", [(1, 32), (3, 96), (40, 768)])
def test_swiglu_matches_float64_even_for_huge_gates(ops, shape):
    gate, up = normal(*shape) * 4, normal(*shape, seed=1)
    gate[0, :4] = [-1e4, -90, 90, 1e4]
    expected = torch.nn.functional.silu(torch.tensor(gate).double()).numpy() * up
    result = swiglu(ops, put_strided(ops, np.concatenate([gate, up], axis=1)))
    # An exponential magnifies the rounding of its argument.
    assert_within(result, expected, (8 + 2 * np.maximum(-gate, 0)) * EPSILON * abs(expected) + 1e-30)


@pytest.mark.parametrize("tokens", [1, 3, 40])
def test_swiglu_opens_as_far_as_a_one_row_product_says(ops, tokens):
    x, both, weight = normal(tokens, 64), put_strided(ops, normal(tokens, 576)), random_weight(F32, 1, 64)
    openness = ops.linear(put(ops, x), [ops.load(weight)])
    assert_within(openness, *product(ops, x, weight))
    expected = get(swiglu(ops, both).double() * openness.double().sigmoid())
    assert_within(swiglu(ops, both, openness), expected, (8 + 2 * abs(get(openness))) * EPSILON * abs(expected) + 1e-30)


@pytest.mark.parametrize("shape", [(1, 32), (3, 100), (40, 768)])
def test_a_bias_is_added_to_every_row_in_place(ops, shape):
    x, bias = normal(*shape), normal(shape[1])
    result = put_strided(ops, x)
    ops.add_bias(result, put(ops, bias))
    assert np.array_equal(get(result), x + bias)


ROUTINGS = {
    "granite": Routing(32, 8),
    "unnormalised": Routing(60, 4, normalise=False, scale=1.5),
    "deepseek-v2": Routing(160, 6, normalise=False, scale=16.0, groups=8, top_groups=3),
    "deepseek-v3": Routing(256, 8, sigmoid=True, scale=2.5, groups=8, top_groups=4, group_terms=2),
    "kimi-k2": Routing(384, 8, sigmoid=True, scale=2.827, group_terms=2),
    "all-chosen": Routing(4, 4, sigmoid=True),
}
each_routing = pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)


def expected_routes(logits, bias, routing):
    logits = torch.tensor(logits).double()
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    ranks = (scores + (0 if bias is None else torch.tensor(bias))).view(len(logits), routing.groups, -1)
    worth = ranks.topk(routing.group_terms).values.sum(-1)
    losers = worth.argsort(descending=True, stable=True)[:, routing.top_groups :]
    ranks[torch.arange(len(logits))[:, None], losers] = -torch.inf
    ids = ranks.flatten(1).argsort(descending=True, stable=True)[:, : routing.top_k]
    weights = scores.gather(1, ids)
    if routing.normalise:
        weights /= weights.sum(-1, keepdim=True)
    return ids.numpy(), weights.numpy() * routing.scale


@each_routing
@pytest.mark.parametrize("biased", [False, True])
def test_routing_matches_float64(ops, routing, biased):
    logits = normal(50, routing.experts)
    # Mostly negative, so that an excluded group cannot pass for one that ranks at zero.
    bias = normal(routing.experts) * 0.1 - 1 if biased else None
    ids, weights = ops.route(put_strided(ops, logits), put(ops, bias) if biased else None, routing)
    expected_ids, expected_weights = expected_routes(logits, bias, routing)
    assert ids.dtype == torch.int32
    np.testing.assert_array_equal(get(ids), expected_ids)
    assert_within(weights, expected_weights, 32 * EPSILON * expected_weights)


@each_routing
@pytest.mark.parametrize(("tokens", "columns"), [(1, 7168), (5, 96), (25, 256)])
def test_a_norm_and_the_routers_product_may_come_before_routing(ops, routing, tokens, columns):
    router, bias = random_weight(F32, routing.experts, columns, size=columns**-0.5), normal(routing.experts) * 0.1
    norm, matrix = normal(columns), ops.load(router)
    for seed in range(2):  # a call must leave nothing behind
        x = normal(tokens, columns, seed=seed) * 3
        expected = x / np.sqrt(np.square(x, dtype=np.float64).mean(-1, keepdims=True) + 1e-5) * norm
        normalised, ids, weights = ops.norm_route(put(ops, x), put(ops, norm), 1e-5, matrix, put(ops, bias), routing)
        assert_within(normalised, expected, 16 * EPSILON * abs(expected))
        logits, tolerance = product(ops, expected, router)
        expected_ids, expected_weights = expected_routes(logits, bias, routing)
        np.testing.assert_array_equal(get(ids), expected_ids)
        # A weight changes by no more than twice the largest change of a logit.
        assert_within(weights, expected_weights, (32 * EPSILON + 2 * tolerance.max()) * expected_weights)


@each_routing
def test_routing_ties_go_to_the_lower_expert(ops, routing):
    logits = np.round(normal(20, routing.experts))
    logits[0] = 0
    ids, _ = ops.route(put(ops, logits), None, routing)
    np.testing.assert_array_equal(get(ids), expected_routes(logits, None, routing)[0])


@each_routing
def test_routing_chooses_distinct_experts_whatever_the_logits(ops, routing):
    logits = normal(6, routing.experts)
    logits[:3] = [[np.nan], [np.inf], [-np.inf]]
    logits[3:, ::2] = [[np.nan], [np.inf], [-np.inf]]
    ids, _ = ops.route(put(ops, logits), None, routing)
    for chosen in get(ids):
        assert len(set(chosen) & set(range(routing.experts))) == routing.top_k


def scramble(x):
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> 31)


def noise(seed, position, count):
    step = np.array([0x9E3779B97F4A7C15], np.uint64)
    key = scramble(scramble(step + np.uint64(seed)) + step * np.uint64(position + 1))
    bits = scramble(key + step * np.arange(1, count + 1, dtype=np.uint64)) | 1
    return -np.log(-np.log1p(-np.minimum(bits / 2.0**64, 1 - EPSILON)))


def kept_scores(logits, rule):
    """(logit - largest) / temperature, and -inf for what top-k and top-p drop."""
    scores = (logits.astype(np.float64) - logits.max()) / rule.temperature
    ranked = np.sort(scores)[::-1]
    if 0 < rule.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[rule.top_k - 1]]
    if rule.top_p < 1:
        shares = np.exp(ranked).cumsum()
        ranked = ranked[: np.searchsorted(shares, rule.top_p * shares[-1]) + 1]
    return np.where(scores >= ranked[-1], scores, -np.inf)


def draw_many(ops, logits, rule, count):
    rows = put(ops, np.tile(logits, (100, 1)))
    batches = [ops.sample(rows, [rule] * 100, range(first, first + 100)).tolist() for first in range(0, count, 100)]
    return np.concatenate(batches)


def test_greedy_sampling_takes_the_first_largest_logit(ops):
    logits = normal(3, 49155)
    logits[1, [70, 40000]] = 9
    logits[2, -1] = 9
    assert ops.sample(put(ops, logits), [Sampling()] * 3, [0] * 3).tolist() == logits.argmax(1).tolist()


@pytest.mark.parametrize("vocabulary", [37, 1000, 151936])
def test_sampling_draws_the_token_that_the_rule_names(ops, vocabulary):
    rules = [
        Sampling(temperature, top_k, top_p, seed)
        for temperature, seed in [(0.6, 0), (1.3, 2**64 - 1)]
        for top_k in (0, 1, 20, 5000)
        for top_p in (1.0, 0.9, 0.3)
    ]
    logits = normal(len(rules), vocabulary) * 3
    positions = [17 * row for row in range(len(rules))]
    expected = [
        (kept_scores(row, rule) + noise(rule.seed, position, vocabulary)).argmax()
        for row, rule, position in zip(logits, rules, positions, strict=True)
    ]
    assert ops.sample(put(ops, logits), rules, positions).tolist() == expected


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        (Sampling(1.0, top_k=1), {4}),
        (Sampling(1.0, top_k=2), {4, 1, 6}),
        (Sampling(1.0, top_k=4), {4, 1, 6, 0}),
        (Sampling(1.0, top_p=1e-9), {4}),
        (Sampling(1.0, top_p=0.31), {4, 1, 6}),
        (Sampling(1.0, top_p=0.71), {4, 1, 6, 0}),
        (Sampling(1.0, top_k=3, top_p=0.4), {4}),
        (Sampling(0.25, top_p=0.6), {4}),
        (Sampling(1.0, top_k=100), {0, 1, 2, 3, 4, 6}),
    ],
)
def test_top_k_and_top_p_keep_equal_logits_together(ops, rule, kept):
    logits = np.log(np.float32([0.15, 0.2, 0.1, 0.05, 0.3, 1e-30, 0.2, 1e-30]))
    assert set(draw_many(ops, logits, rule, 400)) == kept


def test_sampled_tokens_follow_the_softmax(ops):
    logits, rule, count = normal(12), Sampling(0.8, seed=5), 10000
    odds = np.exp(kept_scores(logits, rule))
    expected = count * odds / odds.sum()
    seen = np.bincount(draw_many(ops, logits, rule, count), minlength=12)
    assert ((seen - expected) ** 2 / expected).sum() < 37.4  # chi-squared with 11 degrees, at 1 in 10,000


@pytest.mark.parametrize("rule", [Sampling(), Sampling(1.0), Sampling(1e-30, 5), Sampling(0.7, 5, 0.9)])
def test_sampling_survives_logits_that_are_not_finite(ops, rule):
    logits = np.full((5, 100), np.nan, np.float32)
    logits[1] = -np.inf
    logits[2] = np.inf
    logits[3:, 42] = 1
    logits[4, 50:] = -np.inf
    tokens = ops.sample(put(ops, logits), [rule] * 5, [0] * 5).tolist()
    assert all(0 <= token < 100 for token in tokens)
    assert tokens[3:] == [42, 42]


def test_a_replay_repeats_the_kernels_on_new_inputs(ops):
    table, up, down = (ops.load(random_weight(quant, 256, 256)) for quant in (Q6_K, Q4_K, BF16))
    router = ops.load(random_weight(F32, 32, 256, size=0.1))
    norm, tokens = put(ops, normal(256)), put(ops, np.int32([1, 2]))

    def run():
        residual = ops.embed(table, tokens, 1.0)
        ops.swiglu_linear_add(ops.norm_linear(residual, norm, 1e-6, [up, table]), None, down, residual, 1e-4)
        return ops.norm_route(residual, norm, 1e-6, router, None, Routing(32, 4))[2]

    first = run()
    replay = ops.capture(run)
    assert torch.equal(replay(), first)
    tokens.copy_(put(ops, np.int32([200, 3])))
    assert torch.equal(replay(), run())
    assert not torch.equal(replay(), first)


def test_capturing_runs_nothing(ops):
    weight, x, total = ops.load(random_weight(F32, 32, 32)), put(ops, normal(1, 32)), put(ops, normal(1, 32))

    def run():
        ops.linear_add(x, weight, total, 1.0)
        return total

    before = run().clone()
    replay = ops.capture(run)
    assert torch.equal(total, before)
    assert not torch.equal(replay(), before)
