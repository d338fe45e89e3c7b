"""The expert cache's hit rate and gain on traced routing, beside uniformly random routing. Prints a Markdown table.

    python -m benchmarks.replay_routing trace.npz /dev/shm/replay.gguf [--json FILE] [-- SERVE OPTIONS]

The trace comes from `benchmarks.trace_routing`. The server is not told of it: the model's weights replay it. Token t's
embedding marks position t's experts, in channels that the routers copy, and the head maps token t to t + 1. So one
prompt token starts a walk through the trace. As many tokens again walk through random routing.
"""

import argparse
import asyncio
import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from ktray.cli.bench.client import Chunk, Client, connect
from ktray.cli.bench.report import DecodeRow, decode_row
from ktray.cli.bench.shapes import qwen3_30b
from ktray.cli.bench.synthetic import write_model
from ktray.cli.spawn import spawned_server
from ktray.errors import KtrayError
from ktray.weights.quant import F16
from ktray.weights.weight import Weight

EXPERTS = 32  # Granite's
EMBEDDING = 64.0  # so large that what the random layers add changes no choice
LOGIT = 100.0  # of the next token; the others stay far enough below for sampling never to choose them
WARM_UP_TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("model", type=Path, help="is written, and removed afterwards")
    parser.add_argument("serve_options", nargs="*")
    parser.add_argument("--tokens", type=int, default=256, help="from the middle of each document")
    parser.add_argument("--caches", nargs="+", default=["25%", "0"], help="values of --gpu-expert-cache")
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--width", type=int, default=1536, help="of an expert; a token's must exceed the CPU's cache")
    parser.add_argument("--json", type=Path, help="gets the figures of each document")
    options = parser.parse_intermixed_args()

    with np.load(options.trace) as trace:
        ids, lengths = trace["ids"], trace["lengths"]
    if options.tokens >= lengths.min():
        parser.error(f"--tokens must be below {lengths.min()}, the length of the shortest document")
    starts = lengths.cumsum() - (lengths + options.tokens) // 2
    walks = {"traced": starts.tolist(), "uniform": (starts + len(ids)).tolist()}

    write_replay(options.model, np.concatenate([ids, uniform_routing(ids.shape)]), options.hidden, options.width)
    results: dict[str, dict[str, list[DecodeRow]]] = {}
    try:
        for cache in options.caches:
            serve_options = ["--gpu-expert-cache", cache, "--max-batch-size", "1", *options.serve_options]
            with spawned_server(str(options.model), serve_options) as url:
                results[cache] = asyncio.run(replay(url, walks, options.tokens))
            if options.json:
                options.json.write_text(json.dumps(results, default=asdict, indent=1))
            print_table(results)
    except KtrayError as error:
        raise SystemExit(str(error)) from None
    finally:
        options.model.unlink()


def uniform_routing(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random((*shape[:2], EXPERTS)).argsort()[..., : shape[2]]


def write_replay(path: Path, ids: np.ndarray, hidden: int, width: int) -> None:
    """A model of Qwen3's family in which token t chooses the experts `ids[t]` [layers, 8], and is followed by t + 1."""
    tokens, layers, _ = ids.shape
    marks = np.full((tokens, layers * EXPERTS), -1, np.float32)
    np.put_along_axis(marks.reshape(tokens, layers, EXPERTS), ids.astype(np.intp), 1, axis=2)
    codes = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (tokens, hidden - marks.shape[1]))
    head = np.hstack([np.zeros_like(marks), np.roll(codes, 1, axis=0) * (LOGIT / codes.shape[1])])
    given = {
        "token_embd.weight": Weight.from_floats(np.hstack([marks, codes]) * EMBEDDING, F16),
        "output.weight": Weight.from_floats(head, F16),
    }
    for layer in range(layers):
        given[f"blk.{layer}.ffn_gate_inp.weight"] = Weight.from_floats(np.eye(EXPERTS, hidden, layer * EXPERTS))
    shape = replace(qwen3_30b(layers, hidden, EXPERTS, width), vocab_size=tokens)
    write_model(path, "Replayed routing", shape, None, given)


async def replay(url: str, walks: dict[str, list[int]], tokens: int) -> dict[str, list[DecodeRow]]:
    """For each kind of routing, a row for each starting token. The cache is warmed on what leads up to the first."""
    rows: dict[str, list[DecodeRow]] = {routing: [] for routing in walks}
    async with connect(url) as client:
        for routing, starts in walks.items():
            await walk(client, max(0, starts[0] - WARM_UP_TOKENS), WARM_UP_TOKENS)
            for start in starts:
                before = await client.stats()
                stream = await walk(client, start, tokens)
                rows[routing].append(decode_row([stream], before, await client.stats()))
    return rows


async def walk(client: Client, start: int, tokens: int) -> list[Chunk]:
    stream = [chunk async for chunk in client.generate([start], tokens)]
    if [token for chunk in stream for token in chunk.tokens] != [*range(start + 1, start + 1 + tokens)]:
        raise SystemExit(f"the server left the trace after token {start}")
    return stream


def print_table(results: dict[str, dict[str, list[DecodeRow]]]) -> None:
    print("\n| routing | cache | hit rate | read by the GPU | tok/s | against no cache |\n|---|---|---|---|---|---|")
    for cache, routings in results.items():
        for routing, rows in routings.items():
            hits = statistics.mean(row.hit_rate for row in rows)
            uploads = statistics.mean(row.uploaded_share for row in rows)
            gain = f"{_speed(rows) / _speed(results['0'][routing]):.2f}" if "0" in results else ""
            print(f"| {routing} | {cache} | {hits:.1%} | {uploads:.1%} | {_speed(rows):.1f} | {gain} |", flush=True)


def _speed(rows: Sequence[DecodeRow]) -> float:
    return statistics.harmonic_mean([row.tokens_per_second for row in rows])


if __name__ == "__main__":
    main()
