"""Experts that stay on the GPU, against NumPy in float64."""

import itertools

import numpy as np
import pytest
import torch

from ktray.errors import PlanError
from ktray.experts.client import NoExperts
from ktray.experts.resident import ResidentExperts
from ktray.ops.base import Matrix
from ktray.ops.cuda import CudaOps
from ktray.ops.cuda_experts import ExpertBank, RoutedTokens, kernels_for
from ktray.ops.expert_scratch import MOST_CHOICES, scratch_bytes
from ktray.ops.nvrtc import load_all
from ktray.weights.quant import BF16, F16, F32, FP8, Q4_K, Q6_K, Q8_0, QUANT_TYPES
from tests.support.experts import assert_matches, random_experts

pytestmark = pytest.mark.gpu

# Relative errors of a token's result. On tensor cores six operands are rounded to bfloat16's eight bits, each
# by 0.002 of itself in the mean, and the activation passes some of that on twice.
# With a few tokens, quantised weights have only their inputs rounded, to int16s: by 0.00003 in the mean.
FLOAT32, INT16, BFLOAT16 = 2e-5, 1e-4, 0.01


@pytest.fixture(scope="module")
def ops():
    ops = CudaOps()
    ops.prepare([])
    load_all(kernels_for(QUANT_TYPES.values()))  # side by side, which is quicker than test by test
    return ops


def hold(ops, experts):
    resident = ResidentExperts(ops, NoExperts())
    resident.add_layer(3, experts)
    return resident


def random_call(experts, tokens, top_k, seed=0):
    """Low numbers are chosen far more often, so that some experts fill several tiles and some get no token."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((tokens, experts[0].gate.shape[1]), np.float32)
    ids = np.argsort(rng.gumbel(size=(tokens, len(experts))) - np.linspace(0, 8, len(experts)))[:, -top_k:]
    return x, ids.astype(np.int32), rng.uniform(0.1, 1, (tokens, top_k)).astype(np.float32)


def run(ops, resident, call):
    x, ids, weights = (torch.from_numpy(array).to(ops.device) for array in call)
    residual = torch.zeros_like(x)
    resident.add_to(residual, 3, x, ids, weights, None)
    return residual.cpu().numpy()


@pytest.mark.parametrize("quant", QUANT_TYPES.values(), ids=QUANT_TYPES)
def test_experts_of_every_type_decode_and_prefill(ops, quant):
    experts = random_experts([quant] * 3, 5)
    resident = hold(ops, experts)
    for tokens, tolerance in [
        (2, FLOAT32 if quant.is_float or quant == FP8 else INT16),
        (70, FLOAT32 if quant == F32 else BFLOAT16),
    ]:
        call = random_call(experts, tokens, 2)
        assert_matches(run(ops, resident, call), experts, call, tolerance)


@pytest.mark.parametrize(
    ("types", "hidden", "width"),
    [([Q4_K, Q6_K, Q8_0], 512, 96), ([F16, Q8_0, Q6_K], 160, 256), ([Q8_0, F32, BF16], 32, 32)],
)
@pytest.mark.parametrize("tokens", [1, 3, 65])
def test_gate_up_and_down_may_differ_in_type(ops, types, hidden, width, tokens):
    experts = random_experts(types, 7, hidden, width)
    call = random_call(experts, tokens, 3)
    assert_matches(run(ops, hold(ops, experts), call), experts, call, INT16 if tokens <= 3 else BFLOAT16)


@pytest.mark.parametrize("count", [6, 512])
def test_a_long_chunk_is_taken_in_parts_and_gives_the_same_bits_each_time(ops, count):
    experts = random_experts([Q8_0] * 3, count, 64, 96)
    resident, call = hold(ops, experts), random_call(experts, MOST_CHOICES // 6 + 100, 6)
    result = run(ops, resident, call)
    assert_matches(result, experts, call, BFLOAT16)
    np.testing.assert_array_equal(run(ops, resident, call), result)


@pytest.mark.parametrize(("tokens", "tolerance"), [(1, INT16), (4, INT16), (20, BFLOAT16)])
def test_a_graph_follows_the_choices_of_each_replay(ops, tokens, tolerance):
    experts = random_experts([Q4_K, Q4_K, Q6_K], 8)
    resident = hold(ops, experts)
    inputs = [torch.from_numpy(array).to(ops.device) for array in random_call(experts, tokens, 2)]
    residual = torch.zeros_like(inputs[0])
    replay = ops.capture(lambda: resident.add_to(residual, 3, *inputs, None) or residual)
    for seed in (1, 2, 3):
        call = random_call(experts, tokens, 2, seed)
        for tensor, array in zip(inputs, call, strict=True):
            tensor.copy_(torch.from_numpy(array))
        residual.zero_()
        assert_matches(replay().cpu().numpy(), experts, call, tolerance)


def test_only_held_layers_are_added_and_shared_experts_run_once_in_each(ops):
    experts = random_experts([Q8_0] * 3, 4)
    resident, call = hold(ops, experts), random_call(experts, 1, 2)
    inputs = [torch.from_numpy(array).to(ops.device) for array in call]
    residual = torch.zeros_like(inputs[0])
    for layer in (2, 3, 4):
        resident.add_to(residual, layer, *inputs, lambda: residual.add_(1 / 64))
    assert_matches(residual.cpu().numpy() - 3 / 64, experts, call, INT16)


def test_the_scratch_space_is_as_planned(ops):
    experts = random_experts([Q8_0] * 3, 8, 1024, 512)
    resident, tokens = hold(ops, experts), 2 * MOST_CHOICES // 4
    inputs = [torch.from_numpy(array).to(ops.device) for array in random_call(experts, tokens, 4)]
    residual = torch.zeros_like(inputs[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    resident.add_to(residual, 3, *inputs, None)
    assert 0.5 < (torch.cuda.max_memory_allocated() - before) / scratch_bytes(tokens, 1024, 512, 4) <= 1


def bank_of(ops, experts, cuts=()):
    def stack(weights):
        data = torch.from_numpy(np.stack([weight.data for weight in weights])).to(ops.device)
        return Matrix(weights[0].type, data, *weights[0].shape)

    gates, ups, downs = zip(*experts, strict=True)
    pieces = itertools.pairwise([0, *cuts, downs[0].shape[1]])
    return ExpertBank(stack(gates), stack(ups), tuple(stack([w.columns(*piece) for w in downs]) for piece in pieces))


def run_banks(ops, call, banks, counted):
    """`banks` maps each one's first choice to it."""
    x, ids, weights = (torch.from_numpy(array).to(ops.device) for array in call)
    residual, routed = torch.zeros_like(x), RoutedTokens(x, ids, weights)
    for first, bank in banks.items():
        counts = np.array([(call[1] == first + slot).sum() for slot in range(len(bank.gate.data))])
        routed.add_to(residual, bank, first, counts if counted else None)
    return residual.cpu().numpy()


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(("tokens", "tolerance"), [(1, INT16), (9, INT16), (17, BFLOAT16), (300, BFLOAT16)])
def test_banks_add_up_to_the_layer_and_skip_other_choices(ops, tokens, tolerance, counted):
    experts = random_experts([Q4_K, Q4_K, Q8_0], 24, 256, 160)
    x, ids, weights = random_call(experts, tokens, 10)
    ids[:, 3], ids[::2, 6] = -1, 24
    banks = {0: bank_of(ops, experts[:3], [32, 128]), 3: bank_of(ops, experts[3:20]), 20: bank_of(ops, experts[20:])}
    result = run_banks(ops, (x, ids, weights), banks, counted)
    inside = (ids >= 0) & (ids < 24)
    assert_matches(result, [*experts, experts[0]], (x, np.where(inside, ids, 24), weights * inside), tolerance)


@pytest.mark.parametrize(("tokens", "tolerance"), [(2, INT16), (40, BFLOAT16)])
def test_a_bank_may_have_more_slots_than_a_layer_has_experts(ops, tokens, tolerance):
    experts = random_experts([Q8_0] * 3, 3000, 32, 32)
    x, ids, weights = random_call(experts[:6], tokens, 4)
    call = x, np.int32([5, 1029, 2053, 6, 1023, 2047])[ids], weights  # most of them hash alike
    assert_matches(run_banks(ops, call, {0: bank_of(ops, experts)}, counted=False), experts, call, tolerance)


@pytest.mark.parametrize("tokens", [MOST_CHOICES // 2, MOST_CHOICES + 20])
def test_counted_choices_are_taken_in_parts_within_the_planned_space(ops, tokens):
    experts = random_experts([Q8_0] * 3, 6, 64, 256)
    call, banks = random_call(experts, tokens, 3), {0: bank_of(ops, experts)}
    torch.cuda.reset_peak_memory_stats()
    # Not allocated bytes: the allocator may serve a request with a larger block that an earlier test left.
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = run_banks(ops, call, banks, counted=True)
    arguments = sum(array.nbytes for array in (*call, result))
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert peak - before - arguments <= scratch_bytes(tokens, 64, 256, 3)
    assert_matches(result, experts, call, BFLOAT16)
    np.testing.assert_array_equal(run_banks(ops, call, banks, counted=True), result)


def test_a_layer_whose_experts_differ_is_refused(ops):
    with pytest.raises(PlanError, match=r"up matrices of layer 3.*Q4_K.*Q8_0"):
        hold(ops, random_experts([Q8_0] * 3, 1) + random_experts([Q8_0, Q4_K, Q8_0], 1))
