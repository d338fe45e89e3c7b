"""Single-token expert speed for each weight type, beside llama.cpp on the same bytes. Prints a Markdown table.

    python -m benchmarks.expert_types [--threads N] [--isa avx2] [TYPE ...]

The layer has the shape of Qwen3-30B-A3B's. Tokens take its experts in turn, so each is read from memory, not from a
cache. llama.cpp's figure is the better of reading in place and repacking, which it does by default where it can.
"""

import argparse
import contextlib
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.expert_layer import small_page_stack
from benchmarks.ggml_layer import GgmlLayer, repacking_buffer_types
from ktray import _native
from ktray.experts.kernel import ExpertKernel
from ktray.weights.quant import FP8, QUANT_TYPES, QuantType

HIDDEN, WIDTH, TOP_K = 2048, 768, 8
ROUNDS = 15  # by turns, and the best counts, since a shared machine changes speed from second to second


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="all of them if none is named")
    parser.add_argument("--threads", type=int, default=len(allowed), help="one thread is timed by its CPU clock")
    parser.add_argument("--isa", choices=_native.supported_isas(), default=_native.current_isa(), help="for ktray")
    parser.add_argument("--megabytes", type=int, default=max(256, 4 * _largest_cache() >> 20), help="of each layer")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each type and side")
    options = parser.parse_args()
    if unknown := set(options.types) - set(QUANT_TYPES):
        parser.error(f"unknown types {', '.join(sorted(unknown))}; choose from {', '.join(QUANT_TYPES)}")
    _native.select_isa(options.isa)

    print(f"{options.isa}, threads: {options.threads}, {options.megabytes} MiB of experts\n")
    print("| type | bits a weight | ktray, GB/s | llama.cpp, GB/s | ratio |\n|---|---|---|---|---|")
    for name in options.types or QUANT_TYPES:
        quant = QUANT_TYPES[name]
        ours, *theirs = measure(quant, allowed[: options.threads], options.megabytes << 20, options.seconds)
        peer = f"{max(theirs):.1f} | {ours / max(theirs):.2f}" if theirs else "|"
        print(f"| {name} | {8 * quant.block_bytes / quant.block_size:.2f} | {ours:.1f} | {peer} |", flush=True)


def measure(quant: QuantType, cpus: Sequence[int], size: int, seconds: float) -> list[float]:
    """GB/s for ktray, and then for each way in which ggml can run the type."""
    token_bytes = TOP_K * 3 * WIDTH * quant.row_bytes(HIDDEN)
    experts = TOP_K * max(2, size // token_bytes)
    shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = [small_page_stack(quant, experts, *shape) for shape in shapes]
    rng = np.random.default_rng(0)
    choices = rng.permutation(experts).astype(np.int32).reshape(-1, 1, TOP_K)
    x, shares = rng.standard_normal((1, HIDDEN), np.float32), np.ones((1, TOP_K), np.float32)

    kernel = ExpertKernel(cpus, False, HIDDEN, TOP_K, 1)
    kernel.add_layer(0, *([weight[expert] for expert in range(experts)] for weight in weights))
    runs: list[Callable[[np.ndarray], np.ndarray]] = [lambda ids: kernel.run(0, x, ids, shares)]
    with contextlib.ExitStack() as cleanup:
        for buffer_type in [] if quant == FP8 else [None, *repacking_buffer_types()]:
            layer = cleanup.enter_context(contextlib.closing(GgmlLayer(weights, TOP_K, len(cpus), buffer_type)))
            if layer.is_supported:
                runs.append(functools.partial(layer.run, x))

        ours, *theirs = (run(choices[0]).sum(0) for run in runs)
        if not all(np.linalg.norm(ours - other) < 0.05 * np.linalg.norm(other) for other in theirs):
            raise SystemExit(f"ktray and ggml disagree about a layer of {quant.name}")

        clock = time.thread_time if len(cpus) == 1 else time.perf_counter
        times = np.empty((ROUNDS, len(runs)))
        for turn, side in np.ndindex(times.shape):
            times[turn, side] = _median_time(runs[side], choices, seconds / ROUNDS, clock)
            # Neither side's idle threads may spin during the other's turn.
            kernel.native.pool.rest()
            time.sleep(0.02)
    return list(token_bytes / times.min(0) / 1e9)


def _median_time(
    run: Callable[[np.ndarray], object], choices: np.ndarray, seconds: float, clock: Callable[[], float]
) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        for ids in choices:
            start = clock()
            run(ids)
            times.append(clock() - start)
    return statistics.median(times)


def _largest_cache() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)


if __name__ == "__main__":
    main()
