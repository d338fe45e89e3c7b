"""What only the GPU has: several kernels for one product, launches of bounded size, and graphs."""

import numpy as np
import pytest
import torch

from ktray.messages.generation import Sampling
from ktray.ops.cuda import CudaOps
from ktray.ops.cuda_linear import MAX_GEMV_TOKENS
from ktray.ops.routing import Routing
from ktray.weights.quant import F16, F32, FP8, Q4_K, Q6_K, Q8_0, QUANT_TYPES
from ktray.weights.weight import Weight
from tests.support.blocks import random_weight

pytestmark = pytest.mark.gpu

each_type = pytest.mark.parametrize("quant", QUANT_TYPES.values(), ids=QUANT_TYPES)


@pytest.fixture(scope="module")
def ops():
    ops = CudaOps()
    ops.prepare(QUANT_TYPES.values())
    return ops


def random_input(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def in_int16(x):
    """Each 16 values in steps of the least power of two that keeps them below 2**15."""
    units = x.double().unflatten(-1, (-1, 16))
    steps = 2 ** (units.abs().amax(-1, keepdim=True) / 32767.5).log2().floor() * 2
    return ((units / steps).round() * steps).flatten(-2)


def product(x, weight):
    """In float64, from operands rounded as the kernel for this many tokens rounds them."""
    w = torch.from_numpy(weight.to_floats())
    if weight.type != F32 and len(x) > MAX_GEMV_TOKENS:
        dtype = torch.float16 if weight.type == F16 else torch.bfloat16
        x, w = x.to(dtype), w.to(dtype)
    elif not weight.type.is_float and weight.type != FP8:
        x = in_int16(x.float())
    return torch.einsum("t...c,...rc->t...r", x.double(), w.double())


def assert_matches(result, expected):
    torch.testing.assert_close(result.cpu().double(), expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@each_type
def test_every_weight_is_decoded_exactly(ops, quant):
    weight = random_weight(quant, 301, 5 * max(32, quant.block_size))
    rows = ops.embed(ops.load(weight), torch.arange(301, dtype=torch.int32, device=ops.device), 1.0)
    np.testing.assert_array_equal(rows.cpu().numpy(), weight.to_floats())


@each_type
@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 11, 17, 70])
def test_every_token_count_is_exact_up_to_its_operands(ops, quant, tokens):
    weight, x = random_weight(quant, 67, 3 * max(32, quant.block_size)), random_input(tokens, 768)
    x = x[:, : weight.shape[1]]
    assert_matches(ops.linear(x.to(ops.device), [ops.load(weight)]), product(x, weight))


@pytest.mark.parametrize("columns", [32, 256, 512, 1024, 2048, 7168])
def test_rows_of_any_length_are_shared_out_among_threads(ops, columns):
    weight, x = random_weight(Q8_0, 21, columns), random_input(2, columns)
    assert_matches(ops.linear(x.to(ops.device), [ops.load(weight)]), product(x, weight))


@each_type
def test_a_product_with_enough_tiles_uses_large_ones(ops, quant):
    columns = max(32, quant.block_size)
    weight, x = random_weight(quant, 32, 130, columns), random_input(128 + 65, 32, columns)
    assert_matches(ops.head_linear(x.to(ops.device), ops.load(weight)), product(x, weight))


@each_type
def test_long_rows_pass_through_shared_memory_in_slabs(ops, quant):
    columns = 1024 + 3 * max(32, quant.block_size)
    weight, x = random_weight(quant, 132, columns), random_input(33, columns)
    assert_matches(ops.linear(x.to(ops.device), [ops.load(weight)]), product(x, weight))


@pytest.mark.parametrize("quant", [F16, Q8_0], ids=lambda quant: quant.name)
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_attentions_float16_results_are_inputs_too(ops, quant, tokens):
    weight, x = random_weight(quant, 10, 7, 544), random_input(tokens, 10, 544).half()
    assert_matches(ops.head_linear(x.to(ops.device), ops.load(weight)), product(x, weight))


@pytest.mark.parametrize("rows", [130, 132])
def test_a_tiled_product_is_added_to_rows_of_any_alignment(ops, rows):
    weight, x, before = random_weight(Q8_0, rows, 64), random_input(45, 64), random_input(45, rows)
    residual = before.clone().to(ops.device)
    ops.linear_add(x.to(ops.device), ops.load(weight), residual, 0.5)
    assert_matches(residual, before + 0.5 * product(x, weight))


@each_type
@pytest.mark.parametrize("tokens", [1, 20])
def test_a_head_may_start_wherever_a_block_does(ops, quant, tokens):
    columns = max(32, quant.block_size)
    weight, x = random_weight(quant, 5, 3, columns), random_input(tokens, 5, columns)
    assert_matches(ops.head_linear(x.to(ops.device), ops.load(weight)), product(x, weight))


@pytest.mark.parametrize("tokens", [1, 20])
def test_weights_that_share_a_launch_keep_their_places(ops, tokens):
    shapes = [(Q4_K, 5), (Q4_K, 2), (Q4_K, 7), (Q4_K, 3), (Q6_K, 9), (Q4_K, 1), (Q4_K, 6)]
    weights, x = [random_weight(quant, rows, 256) for quant, rows in shapes], random_input(tokens, 256)
    result = ops.linear(x.to(ops.device), [ops.load(weight) for weight in weights])
    assert_matches(result, torch.cat([product(x, weight) for weight in weights], dim=1))


def test_activations_of_any_size_keep_16_bits(ops):
    weight, x = random_weight(Q4_K, 9, 256), random_input(5, 256).clamp(-3, 3)
    x[:, ::16] = torch.tensor([4 - 2**-22, -4, 4, 4 - 2**-13, 2**-14 - 4])[:, None]  # about the edge of an int16
    matrix = ops.load(weight)
    for size in (2.0**-100, 1.0, 2.0**100):
        assert_matches(ops.linear((x * size).to(ops.device), [matrix]), product(x, weight) * size)
    assert not ops.linear(torch.zeros(1, 256, device=ops.device), [matrix]).any()


def test_an_input_may_start_at_any_column(ops):
    weight, x = random_weight(F16, 8, 64), random_input(2, 68)
    assert_matches(ops.linear(x.to(ops.device)[:, 1:65], [ops.load(weight)]), product(x[:, 1:65], weight))


@pytest.mark.filterwarnings("error")
def test_a_large_read_only_strided_weight_arrives_whole(ops):
    data = np.random.default_rng(0).integers(0, 256, (5000, 4100), np.uint8)[:, 3:4099]
    data.flags.writeable = False
    assert np.array_equal(ops.load(Weight(F16, data)).data.cpu().numpy(), data)


def test_more_rows_than_one_launch_holds_are_sampled_as_if_alone(ops):
    logits = random_input(70, 100).to(ops.device)
    rules = [Sampling(temperature=1.0, seed=2**64 - 1 - row) for row in range(70)]
    alone = [ops.sample(logits[row : row + 1], [rules[row]], [row]).item() for row in range(70)]
    assert ops.sample(logits, rules, range(70)).tolist() == alone


def test_graphs_that_share_memory_replay_in_any_order(ops):
    weight = random_weight(Q6_K, 256, 256)
    matrix, x = ops.load(weight), torch.zeros(3, 256, device=ops.device)
    replays = {n: ops.capture(lambda n=n: ops.linear(ops.linear(x[:n], [matrix]), [matrix])) for n in (3, 2, 1)}
    for step, n in enumerate([1, 3, 2, 3, 1]):
        values = random_input(n, 256) + step
        x[:n] = values.to(ops.device)
        inner = ops.linear(x[:n], [matrix]).cpu()
        assert_matches(replays[n](), product(inner, weight))


@pytest.mark.parametrize("hopper", [True, False])
def test_kernels_that_overlap_in_a_graph_give_the_bits_of_separate_launches(hopper):
    ops, routing = CudaOps(hopper), Routing(64, 4)
    up, down = ops.load(random_weight(Q4_K, 1024, 1024, size=0.03)), ops.load(random_weight(Q6_K, 1024, 512, size=0.03))
    router, norm = ops.load(random_weight(F32, 64, 1024, size=0.03)), torch.ones(1024, device=ops.device)
    for tokens in (1, 5, 20, 40):
        start = random_input(tokens, 1024).to(ops.device)

        def run(start=start):
            residual = ops.rms_norm(start, norm, 1e-6)
            for _ in range(12):
                x, _, _ = ops.norm_route(residual, norm, 1e-6, router, None, routing)
                ops.swiglu_linear_add(ops.linear(x, [up]), None, down, residual, 1.0)
            return residual

        expected, replay = run(), ops.capture(run)
        assert all(torch.equal(replay(), expected) for _ in range(20))


def test_the_environment_turns_hopper_paths_off(monkeypatch):
    monkeypatch.setenv("KTRAY_HOPPER", "0")
    assert not CudaOps().hopper
