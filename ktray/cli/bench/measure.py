"""Puts a server through a workload."""

import asyncio
import contextlib
import random
import time
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from ktray.cli.bench.client import Chunk, Client, Stats, connect
from ktray.cli.bench.limits import Limits
from ktray.cli.bench.report import DecodeRow, PrefillRow, Report, TooBriefError, decode_row, median_row, prefill_row
from ktray.errors import KtrayError

_DECODE_PROMPT = 16
_WARM_UP_TOKENS = 4
_RETRIES = 2


@dataclass(frozen=True)
class Workload:
    prefill: Sequence[int]  # prompt lengths
    concurrency: Sequence[int]
    tokens: int  # generated per stream
    repeats: int


def measure(url: str, workload: Workload) -> Report:
    return asyncio.run(_measure(url, workload))


async def _measure(url: str, workload: Workload) -> Report:
    async with connect(url) as client:
        stats = await client.stats()
        _check_lengths(workload, stats["context_length"])
        runner = _Runner(client, stats)
        repeats = range(workload.repeats)

        prefill = []
        for length in workload.prefill:
            await runner.prefill(length)  # to warm up
            prefill.append(median_row([await runner.prefill(length) for _ in repeats]))
        decode = []
        for count in workload.concurrency:
            await _together(*(runner.stream(_DECODE_PROMPT, _WARM_UP_TOKENS) for _ in range(count)))
            decode.append(median_row([await runner.decode(count, workload.tokens) for _ in repeats]))

        stats = await client.stats()
        name, limits = await client.model_name(), Limits.of(stats)
        return Report(name, stats["device"], stats["gpu_bytes"], limits.rates, limits.work, prefill, decode)


def _check_lengths(workload: Workload, context: int) -> None:
    needs = [(f"--prefill {length}", length + 1) for length in workload.prefill]
    if workload.concurrency:
        needs.append((f"--tokens {workload.tokens}", _DECODE_PROMPT + workload.tokens))
    for option, length in needs:
        if length > context:
            raise KtrayError(
                f"{option} needs a context of {length} tokens, the server has {context}; "
                "lower it, or give the server a larger --context-length"
            )


class _Runner:
    def __init__(self, client: Client, stats: Stats) -> None:
        self._client, self._stats = client, stats

    async def stream(self, prompt_length: int, tokens: int) -> list[Chunk]:
        return [chunk async for chunk in self._client.generate(self._prompt(prompt_length), tokens)]

    async def prefill(self, length: int) -> PrefillRow:
        start = time.perf_counter()
        (chunk,) = await self.stream(length, 1)
        return prefill_row(length, chunk.time - start, self._stats)

    async def decode(self, count: int, tokens: int) -> DecodeRow:
        """A fast model's run is so short that one hitch can spoil it."""
        for _ in range(_RETRIES):
            with contextlib.suppress(TooBriefError):
                return await self._decode_once(count, tokens)
        return await self._decode_once(count, tokens)

    async def _decode_once(self, count: int, tokens: int) -> DecodeRow:
        streams: list[list[Chunk]] = [[] for _ in range(count)]
        all_begun, one_ended = asyncio.Event(), asyncio.Event()

        async def fill(stream: list[Chunk]) -> None:
            async for chunk in self._client.generate(self._prompt(_DECODE_PROMPT), tokens):
                stream.append(chunk)
                if len(stream) == 1 and all(streams):
                    all_begun.set()
            one_ended.set()

        async def stats_at(moment: asyncio.Event) -> Stats:
            await moment.wait()
            return await self._client.stats()

        before, after, *_ = await _together(stats_at(all_begun), stats_at(one_ended), *map(fill, streams))
        return decode_row(streams, before, after)

    def _prompt(self, length: int) -> list[int]:
        """Unseeded, so that no run finds an earlier one's prompt in a prefix cache."""
        return random.choices(range(self._stats["vocab_size"]), k=length)


async def _together(*jobs: Coroutine[Any, Any, Any]) -> list[Any]:
    """The first failure stops the other jobs, and is raised on its own."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]
