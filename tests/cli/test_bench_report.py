from dataclasses import asdict

import numpy as np
import pytest

from ktray.cli.bench.client import Chunk
from ktray.cli.bench.report import decode_row, median_row, prefill_row
from ktray.errors import KtrayError
from ktray.ops.routing import Routing
from tests.cli.test_bench_limits import GPU, WORK


def stream(start, steps, step_seconds=0.02, per_chunk=1):
    """A first token at `start`, then one per step."""
    later = range(per_chunk, steps + 1, per_chunk)
    return [Chunk(start, [0])] + [Chunk(start + i * step_seconds, [*range(i - per_chunk + 1, i + 1)]) for i in later]


def counters(steps, batch, preemptions=0):
    """Of an engine with 10 MoE layers, whose step takes 12 ms of experts, 1 ms of exchanges and 4 ms of the rest."""
    return {
        "decode_steps": steps,
        "decode_tokens": steps * batch,
        "decode_stage_seconds": steps * 0.017,
        "decode_expert_seconds": steps * 0.012,
        "decode_exchange_seconds": steps * 0.001,
        "decode_expert_layers": steps * 10,
        "decode_experts_read": steps * 10 * 6,
        "decode_experts_uploaded": steps * 10 * 3,
        "decode_experts_cached": steps * 10 * 6,
        "preemptions": preemptions,
        "experts": 128,
        "experts_per_token": 8,
        "rates": asdict(GPU),
        "work": asdict(WORK),
    }


def test_a_step_is_split_into_experts_stage_exchange_and_engine():
    row = decode_row([stream(0, 40), stream(0.1, 40)], counters(100, 2), counters(135, 2))

    assert (row.concurrency, row.tokens_per_second) == pytest.approx((2, 100))
    assert (row.step_ms, row.expert_ms, row.stage_ms, row.exchange_ms, row.engine_ms) == pytest.approx(
        (20, 12, 4, 1, 3)
    )
    assert row.distinct_tokens == 0.5


def test_experts_are_counted_whoever_served_them_and_only_misses_limit_the_speed():
    row = decode_row([stream(0, 40), stream(0.1, 40)], counters(100, 2), counters(135, 2))

    assert (row.experts_used, row.experts_if_uniform) == pytest.approx((15, 15.5))
    assert (row.hit_rate, row.uploaded_share) == pytest.approx((0.4, 0.2))
    assert row.limit.tokens_per_second == pytest.approx(2 / (0.001 + 0.009))


def test_a_split_batch_is_reported_per_engine_step():
    streams = [stream(0, 40, step_seconds=0.04) for _ in range(4)]

    row = decode_row(streams, counters(0, 2), counters(80, 2))

    assert (row.step_tokens, row.step_ms, row.experts_if_uniform) == pytest.approx((2, 20, 15.5))


def test_coalescing_does_not_change_the_rate():
    streams = [stream(0, 42, per_chunk=7), stream(0.05, 42, per_chunk=3)]

    assert decode_row(streams, counters(0, 2), counters(40, 2)).tokens_per_second == pytest.approx(100)


def test_streams_with_hardly_any_chunks_are_timed_around_their_overlap():
    streams = [stream(0, 20, per_chunk=20), stream(0.1, 20, per_chunk=20)]

    assert decode_row(streams, counters(0, 2), counters(15, 2)).tokens_per_second == pytest.approx(100)


def test_time_spent_decoding_alone_is_left_out():
    early = stream(0, 99, step_seconds=0.001) + stream(0.1, 20)
    late = stream(0.1, 20) + stream(0.501, 99, step_seconds=0.001)

    assert decode_row([early, late], counters(0, 2), counters(20, 2)).tokens_per_second == pytest.approx(100)


@pytest.mark.parametrize(("second_begins", "per_chunk"), [(1, 1), (0.8, 1), (0.7, 40)])
def test_streams_that_took_turns_are_refused(second_begins, per_chunk):
    streams = [stream(0, 40, per_chunk=per_chunk), stream(second_begins, 40, per_chunk=per_chunk)]

    with pytest.raises(KtrayError, match="did not decode 2 sequences at once"):
        decode_row(streams, counters(0, 1), counters(40, 1))


def test_a_run_with_a_preemption_is_refused():
    with pytest.raises(KtrayError, match="do not fit the server's KV cache"):
        decode_row([stream(0, 40), stream(0, 40)], counters(0, 2), counters(40, 2, preemptions=1))


@pytest.mark.parametrize("experts", [128, 256])
def test_the_uniform_expectation_matches_a_simulation(experts):
    choices = np.random.default_rng(0).random((1000, 8, experts)).argsort()[..., :8]

    simulated = np.mean([len(np.unique(batch)) for batch in choices])

    assert Routing(experts, 8).distinct_experts(8) == pytest.approx(simulated, rel=0.005)


@pytest.mark.parametrize(("seconds", "median"), [([9, 1, 2], 2), ([1, 2], 2), ([4], 4)])
def test_the_median_is_one_of_the_runs(seconds, median):
    row = median_row([prefill_row(512, each, counters(0, 0)) for each in seconds])

    assert (row.tokens_per_second, row.first_token_ms) == (512 / median, 1000 * median)
