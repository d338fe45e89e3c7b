"""One layer of routed experts on the CPU, beside a plain read of the same memory. Prints a Markdown table.

    python -m benchmarks.expert_layer [--threads N] [--tokens 1 8 512] [--isas amx avx2] [--types Q4_K Q4_K,Q6_K]

Routing is uniformly random, and calls take several layers in turn, so that weights come from memory and not from a
cache. Each figure is a median. The limit is a read of all the layers by the same threads, in eight streams each.
"""

import argparse
import itertools
import mmap
import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ktray import _native
from ktray.experts.kernel import ExpertKernel
from ktray.weights.quant import QUANT_TYPES, QuantType
from ktray.weights.weight import Weight
from tests.support.blocks import random_weight

TOP_K = 8
SHAPES = {"qwen3-30b": (128, 2048, 768), "deepseek-v3": (64, 7168, 2048)}  # experts, hidden and width
FEWEST_CALLS = 4


def main() -> None:
    allowed = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--types", nargs="+", type=_types, default=[_types("Q4_K")], help="a second type is down's")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 128, 512])
    parser.add_argument("--isas", nargs="+", choices=_native.supported_isas(), default=[_native.current_isa()])
    parser.add_argument("--threads", type=int, default=len(allowed))
    parser.add_argument("--gigabytes", type=float, default=3, help="of all the layers together")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    options = parser.parse_args()

    cpus = allowed[-options.threads :]
    print(f"threads: {len(cpus)}\n\n| shape | types | instructions | tokens | ms | GB/s | limit, GB/s | share |")
    print("|---" * 8 + "|")
    for shape, types in itertools.product(options.shapes, options.types):
        os.sched_setaffinity(0, allowed)
        layers = _layers(types, *SHAPES[shape], options.gigabytes * 1e9)
        expert_bytes = sum(weight[0].data.size for weight in layers[0])
        for isa in options.isas:
            _native.select_isa(isa)
            kernel = ExpertKernel(cpus, False, SHAPES[shape][1], TOP_K, max(options.tokens))
            for number, layer in enumerate(layers):
                kernel.add_layer(number, *([weight[index] for index in range(weight.shape[0])] for weight in layer))
            limit = kernel.read_bandwidth(options.seconds)
            kernel.native.pool.pin_caller()
            for tokens in options.tokens:
                seconds, experts_a_second = _measure(kernel, len(layers), *SHAPES[shape][:2], tokens, options.seconds)
                rate, names = experts_a_second * expert_bytes, ", ".join(dict.fromkeys(quant.name for quant in types))
                figures = f"{seconds * 1e3:.3f} | {rate / 1e9:.1f} | {limit / 1e9:.1f} | {rate / limit:.0%}"
                print(f"| {shape} | {names} | {isa} | {tokens} | {figures} |", flush=True)


def small_page_stack(quant: QuantType, experts: int, rows: int, columns: int) -> Weight:
    """Copies of one matrix, in small pages like those of a mapped file."""
    one = random_weight(quant, rows, columns, size=columns**-0.5).data
    memory = mmap.mmap(-1, experts * one.size, mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    data = np.frombuffer(memory, np.uint8).reshape(experts, *one.shape)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(np.copyto, data, itertools.repeat(one)))
    return Weight(quant, data)


def _types(names: str) -> tuple[QuantType, QuantType]:
    """Those of gate and up, and of down."""
    first, _, second = names.partition(",")
    if not {first, second or first} <= set(QUANT_TYPES):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(QUANT_TYPES)}")
    return QUANT_TYPES[first], QUANT_TYPES[second or first]


def _layers(types: Sequence[QuantType], experts: int, hidden: int, width: int, size: float) -> list[list[Weight]]:
    kinds = [(types[0], width, hidden), (types[0], width, hidden), (types[1], hidden, width)]
    count = max(1, round(size / (experts * sum(rows * quant.row_bytes(columns) for quant, rows, columns in kinds))))
    stacks = [small_page_stack(quant, count * experts, rows, columns) for quant, rows, columns in kinds]
    return [[stack[layer * experts : (layer + 1) * experts] for stack in stacks] for layer in range(count)]


def _measure(
    kernel: ExpertKernel, layers: int, experts: int, hidden: int, tokens: int, seconds: float
) -> tuple[float, float]:
    """The seconds of a call, and the distinct experts that it reads a second."""
    rng = np.random.default_rng(tokens)
    x, shares = rng.standard_normal((tokens, hidden), np.float32), np.full((tokens, TOP_K), 1 / TOP_K, np.float32)
    out = np.empty_like(x)
    times: list[float] = []
    rates: list[float] = []
    kernel.native.pool.keep_awake(True)
    while len(times) < FEWEST_CALLS or sum(times) < seconds:
        ids = rng.random((tokens, experts)).argsort(1)[:, :TOP_K].astype(np.int32)
        start = time.perf_counter()
        read = kernel.native.run(len(times) % layers, x, ids, shares, out)
        times.append(time.perf_counter() - start)
        rates.append(read / times[-1])
    kernel.native.pool.keep_awake(False)
    return statistics.median(times), statistics.median(rates)


if __name__ == "__main__":
    main()
