"""From arrival times and counters to the figures that a benchmark reports."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ktray.cli.bench.client import Chunk, Stats
from ktray.cli.bench.limits import Limit, Limits
from ktray.errors import KtrayError
from ktray.messages.rates import Rates
from ktray.ops.routing import Routing
from ktray.planner.work import Work


class TooBriefError(KtrayError):
    """The streams of a decode run hardly overlapped."""


@dataclass(frozen=True)
class PrefillRow:
    tokens: int
    tokens_per_second: float
    limit: Limit | None
    first_token_ms: float


@dataclass(frozen=True)
class DecodeRow:
    concurrency: int
    tokens_per_second: float  # of all streams together
    limit: Limit | None  # for the experts that were used, and the hit rate
    step_tokens: float  # below the concurrency if the engine splits its batch
    step_ms: float  # the sum of the next four
    expert_ms: float  # on the slowest shard
    exchange_ms: float
    stage_ms: float  # on the GPU, or in a CPU stage, without the experts
    engine_ms: float  # with Ray calls and HTTP; negative if stages overlap
    experts_used: float  # distinct ones per step and layer in host memory
    experts_if_uniform: float
    hit_rate: float  # the share of those used that was in a GPU's cache
    uploaded_share: float  # and the share that a GPU read from host memory
    distinct_tokens: float  # as a share of those generated


@dataclass(frozen=True)
class Report:
    model: str
    device: str
    gpu_bytes: int
    rates: Rates
    work: Work
    prefill: list[PrefillRow]
    decode: list[DecodeRow]


Row = TypeVar("Row", PrefillRow, DecodeRow)


def prefill_row(tokens: int, seconds: float, stats: Stats) -> PrefillRow:
    return PrefillRow(tokens, tokens / seconds, Limits.of(stats).prefill(tokens), 1000 * seconds)


def decode_row(streams: Sequence[Sequence[Chunk]], before: Stats, after: Stats) -> DecodeRow:
    """`before` is from when the last stream began, and `after` from when the first one ended."""

    def grown(counter: str) -> float:
        return after[counter] - before[counter]

    rate, steps = _joint_rate(streams), grown("decode_steps")
    if rate is None or not steps:
        raise TooBriefError(
            f"the server did not decode {len(streams)} sequences at once for long enough to measure; "
            "lower --concurrency, raise --tokens, or give the server a larger --max-batch-size or --kv-tokens"
        )
    if grown("preemptions"):
        raise KtrayError(
            f"{len(streams)} sequences do not fit the server's KV cache at once; "
            "lower --concurrency or --tokens, or give the server more --kv-tokens"
        )
    step_tokens = grown("decode_tokens") / steps
    step_ms = 1000 * step_tokens / rate
    busy_ms = 1000 * grown("decode_stage_seconds") / steps
    expert_ms = 1000 * grown("decode_expert_seconds") / steps
    exchange_ms = 1000 * grown("decode_exchange_seconds") / steps
    cached, uploaded = grown("decode_experts_cached"), grown("decode_experts_uploaded")
    used = grown("decode_experts_read") + cached + uploaded
    experts_used, hit_rate = used / max(grown("decode_expert_layers"), 1), cached / max(used, 1)
    generated = [token for stream in streams for chunk in stream for token in chunk.tokens]
    return DecodeRow(
        concurrency=len(streams),
        tokens_per_second=rate,
        limit=Limits.of(after).decode(step_tokens, experts_used, hit_rate, batches=len(streams) / step_tokens),
        step_tokens=step_tokens,
        step_ms=step_ms,
        expert_ms=expert_ms,
        exchange_ms=exchange_ms,
        stage_ms=busy_ms - expert_ms - exchange_ms,
        engine_ms=step_ms - busy_ms,
        experts_used=experts_used,
        experts_if_uniform=Routing(after["experts"], after["experts_per_token"]).distinct_experts(step_tokens),
        hit_rate=hit_rate,
        uploaded_share=uploaded / max(used, 1),
        distinct_tokens=len(set(generated)) / len(generated),
    )


def median_row(rows: Sequence[Row]) -> Row:
    """A whole row, so that its parts still add up. Of two middle ones, the slower."""
    return sorted(rows, key=lambda row: row.tokens_per_second)[(len(rows) - 1) // 2]


def _joint_rate(streams: Sequence[Sequence[Chunk]]) -> float | None:
    """Tokens per second while all the streams ran, if they did.

    Each stream is timed between two of its own chunks, so it does not matter how tokens were coalesced. If fewer
    than two fall within the overlap, the nearest ones around it are used, unless they span over twice its length.
    """
    start, end = max(stream[0].time for stream in streams), min(stream[-1].time for stream in streams)
    rate = 0.0
    for stream in streams:
        times = [chunk.time for chunk in stream]
        timed = stream[bisect_left(times, start) : bisect_right(times, end)]
        if len(timed) < 2:
            timed = stream[bisect_right(times, start) - 1 : bisect_left(times, end) + 1]
        if end <= start or timed[-1].time - timed[0].time > 2 * (end - start):
            return None
        rate += sum(len(chunk.tokens) for chunk in timed[1:]) / (timed[-1].time - timed[0].time)
    return rate
