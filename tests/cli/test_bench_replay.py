"""The model that `benchmarks.replay_routing` writes must take an unmodified server through a trace."""

import asyncio

import numpy as np
import pytest

from benchmarks.replay_routing import uniform_routing, walk, write_replay
from ktray.cli.bench.client import connect
from tests.support.server import Server

pytestmark = pytest.mark.slow

TOKENS = 48


def distinct_experts(ids, leader, follower, lag):
    """Summed over layers and steps, for two walks of which one starts `lag` steps late."""
    total = 0
    for step in range(TOKENS + lag):
        running = [start + done for start, done in [(leader, step), (follower, step - lag)] if 0 <= done < TOKENS]
        total += sum(len(np.unique(ids[running, layer])) for layer in range(ids.shape[1]))
    return total


async def walk_together(url, starts):
    async with connect(url) as client:
        before = await client.stats()
        await asyncio.gather(*(walk(client, start, TOKENS) for start in starts))
        after = await client.stats()
    return [after[counter] - before[counter] for counter in ("decode_steps", "decode_experts_read")]


def test_two_walks_read_exactly_the_experts_that_the_trace_gives_them(tmp_path):
    """One walk always reads eight a layer, but how many two share depends on each choice of both."""
    path, ids = tmp_path / "replay.gguf", uniform_routing((400, 24, 8))
    write_replay(path, ids, hidden=1024, width=256)

    with Server(path, "--device", "cpu", "--kv-tokens", 1024, "--max-batch-size", 2) as server:
        server.wait_until_ready()
        path.unlink()  # pytest keeps old temporary folders
        for first, second in [(0, 200), (60, 345), (130, 270)]:
            steps, read = asyncio.run(walk_together(server.url, [first, second]))

            lag = steps - TOKENS
            assert lag < TOKENS / 2
            assert read in {distinct_experts(ids, first, second, lag), distinct_experts(ids, second, first, lag)}
