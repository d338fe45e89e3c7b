"""What only the CPU promises: the same bits in any batch, weights read in place, and quiet threads."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from ktray.ops.cpu import CpuOps
from ktray.weights.quant import F32, QUANT_TYPES
from ktray.weights.weight import Weight
from tests.support.blocks import ISAS, cpus, fenced, instruction_set, random_weight, set_steps
from tests.support.oracle import reference_floats

each_type = pytest.mark.parametrize("quant", QUANT_TYPES.values(), ids=QUANT_TYPES)


@pytest.fixture(params=ISAS)
def ops(request):
    with instruction_set(request.param):
        yield CpuOps(cpus(3), shares_cores=True)


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@each_type
def test_random_bytes_decode_exactly(ops, quant):
    # Enough blocks to meet every point of the largest grid.
    blocks = np.random.default_rng(quant.id).integers(0, 256, (1024, quant.row_bytes(max(quant.block_size, 32))), "u1")
    with np.errstate(all="ignore"):
        expected = reference_floats(quant, blocks)
    result = ops.embed(ops.load(Weight(quant, blocks)), torch.arange(1024, dtype=torch.int32), 1.0).numpy()

    # Random scales may be infinite or nearly so. NaN must come out as NaN.
    sane = ~(abs(expected) > 1e30).any(axis=1)
    assert sane.sum() > 16
    np.testing.assert_array_equal(result[sane], expected[sane])


@each_type
def test_a_product_has_the_same_bits_for_any_batch_and_threads(ops, quant):
    columns = 768 + max(quant.block_size, 32) % 256  # so that short blocks do not fill their last run
    weights, x = [ops.load(random_weight(quant, 70, columns))], normal(207, columns)
    alone = CpuOps(cpus(1), shares_cores=True)
    expected = torch.cat([alone.linear(row, weights) for row in x.split(1)])
    for size in (3, 12, 207):
        assert torch.equal(torch.cat([ops.linear(part, weights) for part in x.split(size)]), expected)


@each_type
@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("rows", [1, 32, 45])
def test_no_kernel_reads_outside_its_weight(ops, quant, at_end, rows):
    weight = random_weight(quant, rows, 3 * max(quant.block_size, 32))
    plain, guarded = ops.load(weight), ops.load(fenced(weight, at_end))
    x, tokens = normal(17, plain.columns), torch.tensor([0, rows - 1], dtype=torch.int32)
    for batch in (x, x[:2], x[:1]):
        assert torch.equal(ops.linear(batch, [guarded]), ops.linear(batch, [plain]))
    assert torch.equal(ops.embed(guarded, tokens, 1.0), ops.embed(plain, tokens, 1.0))


@each_type
def test_weights_are_read_in_place_at_any_address(ops, quant):
    weight, x = random_weight(quant, 32, 256), normal(2, 256)
    shifted = np.zeros(weight.data.size + 1, np.uint8)[1:].reshape(weight.data.shape)
    matrix = ops.load(Weight(quant, shifted))
    shifted[...] = weight.data
    assert torch.equal(ops.linear(x, [matrix]), ops.linear(x, [ops.load(weight)]))


@pytest.mark.parametrize(
    "quant", [quant for quant in QUANT_TYPES.values() if quant.block_size in (32, 256)], ids=lambda quant: quant.name
)
@pytest.mark.parametrize("tokens", [1, 8], ids=["few", "many"])
def test_extreme_codes_do_not_saturate(ops, quant, tokens):
    # A row for each byte, repeated throughout its block.
    blocks = np.repeat(np.arange(256, dtype=np.uint8)[:, None], quant.block_bytes, axis=1)
    set_steps(quant, blocks, np.random.default_rng(0))
    weight = Weight(quant, blocks)
    floats = torch.tensor(weight.to_floats()).double()
    x = torch.cat([torch.ones(tokens, quant.block_size), -torch.ones(tokens, quant.block_size)])
    error = ops.linear(x, [ops.load(weight)]) - x.double() @ floats.T
    # Types with minimums subtract two sums of up to a thousand, each rounded to float32.
    assert (error.abs() <= 1e-4 + 1e-6 * floats.sum(1).abs()).all()


@each_type
def test_zero_and_nan_activations_reach_only_their_own_results(ops, quant):
    x = normal(3, 256)
    x[0] = 0
    x[1, 77] = torch.nan
    result = ops.linear(x, [ops.load(random_weight(quant, 8, 256))])
    assert (result[0] == 0).all()
    assert result[1].isnan().all()
    assert result[2].isfinite().all()


def test_a_replay_keeps_its_tensors_and_threads_alive():
    def capture():
        ops = CpuOps(cpus(2), shares_cores=True)
        weights = [ops.load(random_weight(F32, 512, 512))]

        def run():
            return ops.linear(ops.linear(normal(64, 512), weights), weights)

        return ops.capture(run), run()

    replay, expected = capture()
    gc.collect()
    successors = [torch.zeros(64, 512) for _ in range(8)]
    assert torch.equal(replay(), expected)
    assert not any(tensor.any() for tensor in successors)


def test_an_error_in_a_replay_reaches_python():
    ops = CpuOps(cpus(1), shares_cores=True)
    table, tokens = ops.load(random_weight(F32, 4, 32)), torch.tensor([4], dtype=torch.int32)
    replay = ops.capture(lambda: ops.embed(table, tokens, 1.0))
    with pytest.raises(ValueError, match="token 4 is outside the vocabulary of 4"):
        replay()


def test_kernels_run_again_after_a_capture_fails():
    ops = CpuOps(cpus(1), shares_cores=True)
    with pytest.raises(ValueError, match="float32"):
        ops.capture(lambda: ops.rms_norm(normal(1, 64).double(), normal(64), 1e-6))
    with pytest.raises(ValueError, match="32 columns and its input 64"):
        ops.linear(normal(1, 64), [ops.load(random_weight(F32, 4, 32))])


def test_every_item_runs_once_with_changing_callers_and_a_missing_cpu():
    ops = CpuOps([*cpus(4), 100000], shares_cores=True)
    weight = ops.load(Weight.from_floats(np.ones((200, 32))))
    x, total = torch.ones(1, 32), torch.zeros(1, 200)

    def add_often():
        for _ in range(300):
            ops.linear_add(x, weight, total, 1.0)
            ops.pool.rest()

    for _ in range(3):
        with ThreadPoolExecutor(1) as caller:
            caller.submit(add_often).result()
    assert (total == 900 * 32).all()


def test_only_a_caller_that_asks_is_pinned():
    allowed = os.sched_getaffinity(0)
    ops = CpuOps([max(allowed)], shares_cores=True)

    def pin():
        ops.pool.pin_caller()
        return os.sched_getaffinity(0)

    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(pin).result() == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


def test_workers_sleep_unless_kept_awake():
    others = {thread.id for thread in psutil.Process().threads()}
    pool = CpuOps(cpus(2), shares_cores=False).pool
    (worker,) = (psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in others)

    def settles_as(status):
        deadline, streak = time.monotonic() + 10, 0
        while streak < 10 and time.monotonic() < deadline:
            streak = streak + 1 if worker.status() == status else 0
            time.sleep(0.003)
        return streak == 10

    for send_to_sleep in (lambda: pool.keep_awake(False), pool.rest):
        pool.keep_awake(True)
        assert settles_as(psutil.STATUS_RUNNING)
        send_to_sleep()
        assert settles_as(psutil.STATUS_SLEEPING)


def test_idlers_have_no_priority_and_end_with_their_pool():
    probe = "import os; os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))"
    if subprocess.run([sys.executable, "-c", probe], capture_output=True, check=False).returncode:
        pytest.skip("this kernel has no idle scheduling class")
    others = {thread.id for thread in psutil.Process().threads()}
    ops = CpuOps(cpus(2), shares_cores=True)
    ops.pool.start_idlers()
    threads = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in others]

    def soon(condition):
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        return condition()

    ops.rms_norm(torch.ones(64, 256), torch.ones(256), 1e-6)
    assert soon(lambda: [os.sched_getscheduler(thread.pid) for thread in threads].count(os.SCHED_IDLE) == 2)
    assert soon(lambda: all(thread.status() == psutil.STATUS_SLEEPING for thread in threads))
    del ops
    assert soon(lambda: not any(os.path.exists(f"/proc/self/task/{thread.pid}") for thread in threads))


def test_the_environment_chooses_the_instruction_set():
    def start(name):
        code = "from ktray.experts.kernel import ExpertKernel; print(ExpertKernel([0], True, 32, 1, 1).isa)"
        environment = {**os.environ, "KTRAY_CPU_ISA": name}
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)

    assert start("portable").stdout == "portable\n"
    refusal = f"KTRAY_CPU_ISA is 'sse9', which this processor cannot run; use one of {', '.join(ISAS)}"
    assert refusal in start("sse9").stderr
