"""ktray over HTTP against llama.cpp in process, on one file. Prints a Markdown table, and writes all figures as JSON.

    python -m benchmarks.versus_llama MODEL.gguf RESULTS.json [--cache] [--two-stages] [-- SERVE OPTIONS]

Routed experts stay in host memory on both sides, except that with --cache a further row gives both the same bytes of
GPU memory for a quarter of them. Chunks and KV pools are equal. ktray runs with its defaults, and its figure is the
median of three runs. llama.cpp's is the best of all the settings tried. The sides never run at the same time, and a
part that fails leaves a gap in the table.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.llama_peer import LOADS, Context, Trial, cache_warm_up, gpu_free_bytes
from ktray.cli.bench.measure import Workload, measure
from ktray.cli.spawn import spawned_server
from ktray.errors import KtrayError
from ktray.models.model import Model
from ktray.planner.weights import WeightSizes

CACHED, TWO_STAGES = "decode, quarter cache", "decode, two stages"
_CPU_SHARES = {"pinned": (0, 0.5, 0.75, 0.95), "mapped": (0.95,), "repacked": ()}  # pageable uploads must be rare
_LONGEST_CPU_PROMPT = 128  # above it, llama.cpp's CPU kernels are far behind its streaming
_SMALLEST_CHUNK = 512

Results = dict[str, Any]


def main() -> None:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("serve_options", nargs="*")
    parser.add_argument("--prefill", type=int, nargs="*", default=[128, 512, 4096], help="prompt lengths")
    parser.add_argument("--sequences", type=int, nargs="*", default=[1, 8], help="that decode at once")
    parser.add_argument("--cache", action="store_true", help="also decode with a quarter of the experts on the GPU")
    parser.add_argument("--two-stages", action="store_true", help="also decode with two ktray stages")
    parser.add_argument("--loads", nargs="*", choices=LOADS, default=LOADS[:2], help="for llama.cpp")
    parser.add_argument("--threads", type=int, nargs="+", default=[cores, max(1, cores - 2)], help="for llama.cpp")
    parser.add_argument("--timeout", type=int, default=900, help="seconds for each server and each load")
    parser.add_argument("--meanwhile", help="a shell command to run while llama.cpp first loads, and nothing is timed")
    options = parser.parse_intermixed_args()
    if options.cache and not gpu_free_bytes():
        parser.error("--cache needs a GPU")

    comparison = Comparison(options)
    parts = [("ktray", comparison.ktray_in_host_memory)]
    parts += [("ktray with a cache", comparison.ktray_with_cache)] * options.cache
    parts += [("ktray with two stages", comparison.ktray_with_two_stages)] * options.two_stages
    for name, part in parts:
        with comparison.part(name):
            part()
    for index, load in enumerate(options.loads):
        with comparison.part(f"llama.cpp, {load}"):
            comparison.llama(load, None if index else options.meanwhile)
    print_table(comparison.results)
    sys.exit(bool(comparison.results["failures"]))


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._model = options, Model(options.model)
        self._free = gpu_free_bytes()
        chunk_size = max([_SMALLEST_CHUNK, *options.prefill])
        self._context = Context(chunk_size, chunk_size + 1024, max([1, *options.sequences]), stream_experts=True)
        self._lone_context = Context(_SMALLEST_CHUNK, 1024, 1, stream_experts=True)
        self.results: Results = {"model": options.model.stem, "ktray": [], "llama.cpp": [], "failures": []}

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[None]:
        def give_up(*_: object) -> None:
            raise KtrayError(f"it took over {self._options.timeout} s")

        start = time.monotonic()
        signal.signal(signal.SIGALRM, give_up)
        signal.alarm(self._options.timeout)
        try:
            yield
        except (KtrayError, OSError) as error:
            self.results["failures"].append(f"{name}: {error}")
            print(f"{name} failed: {error}", flush=True)
            self._save()
        signal.alarm(0)
        print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)

    def ktray_in_host_memory(self) -> None:
        with self._server(self._context, "--gpu-expert-cache", "0") as url:
            for count in self._options.sequences:
                self._measure(url, _decode_name(count), sequences=count)
            for length in self._options.prefill:
                self._measure(url, _prefill_name(length), prompt=length)

    def ktray_with_cache(self) -> None:
        with self._server(self._lone_context, "--gpu-expert-cache", "25%") as url:
            measure(url, Workload([], [1], tokens=128, repeats=1))  # to fill it
            self._measure(url, CACHED, sequences=1)

    def ktray_with_two_stages(self) -> None:
        with self._server(self._lone_context, "--gpu-expert-cache", "0", "--stages", "2") as url:
            self._measure(url, TWO_STAGES, sequences=1)

    def llama(self, load: str, meanwhile: str | None) -> None:
        command = [sys.executable, "-m", "benchmarks.llama_peer", str(self._options.model), load]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(command, stderr=log, **pipes) as peer,
        ):
            assert peer.stdin
            assert peer.stdout
            try:
                start = time.monotonic()
                if meanwhile:
                    subprocess.run(meanwhile, shell=True, check=False)
                if peer.stdout.readline():
                    print(f"llama.cpp, {load}, is ready after {time.monotonic() - start:.0f} s", flush=True)
                    json.dump([*map(asdict, self._trials(load))], peer.stdin)
                    peer.stdin.close()
                    for result in map(json.loads, peer.stdout):
                        self._record("llama.cpp", result, _settings(result))
                peer.wait()
            finally:
                peer.kill()
            if peer.returncode:
                log.seek(0)
                raise KtrayError(f"it ended with status {peer.returncode}:\n{log.read()[-600:]}")

    def _trials(self, load: str) -> Iterator[Trial]:
        """Uploads from pageable memory are ten times slower, so only pinned experts are streamed."""
        options, routing = self._options, self._model.spec.routing
        streams = load == "pinned"
        context = replace(self._context, stream_experts=streams)
        lengths = [n for n in options.prefill if streams or not self._free or n <= _LONGEST_CPU_PROMPT]
        for threads in options.threads:
            yield from (Trial(_decode_name(count), context, threads, sequences=count) for count in options.sequences)
            yield from (Trial(_prefill_name(length), context, threads, prompt=length) for length in lengths)
        quarter = sum(WeightSizes.of(self._model).experts) // 4
        for share in _CPU_SHARES[load] if options.cache else ():
            context = replace(self._lone_context, cache_bytes=quarter, cpu_share=share)
            first, *others = options.threads
            warm_up = cache_warm_up(routing.experts / 4, routing.top_k, share)
            yield Trial(CACHED, context, first, sequences=1, warm_up=warm_up)
            yield from (Trial(CACHED, context, threads, sequences=1) for threads in others if share)

    @contextlib.contextmanager
    def _server(self, context: Context, *options: str) -> Iterator[str]:
        sizes = f"--chunk-size {context.chunk_size} --kv-tokens {context.kv_tokens}"
        arguments = [*sizes.split(), "--max-batch-size", str(context.max_sequences), *options]
        start = time.monotonic()
        with spawned_server(str(self._options.model), [*arguments, *self._options.serve_options]) as url:
            print(f"ktray is ready after {time.monotonic() - start:.0f} s", flush=True)
            yield url

    def _measure(self, url: str, name: str, prompt: int = 0, sequences: int = 0) -> None:
        tokens = 64 if sequences == 1 else 32
        report = measure(url, Workload([prompt] if prompt else [], [sequences] if sequences else [], tokens, repeats=3))
        row = report.prefill[0] if prompt else report.decode[0]
        facts = {"gpu_bytes": self._free - gpu_free_bytes(), "rates": asdict(report.rates), "work": asdict(report.work)}
        self._record("ktray", {"row": name, "device": report.device} | asdict(row) | facts, _details(asdict(row)))

    def _record(self, side: str, result: Results, details: str) -> None:
        print(f"  {side}, {result['row']}: {result['tokens_per_second']:,.1f} tok/s ({details})", flush=True)
        self.results[side].append(result)
        self._save()

    def _save(self) -> None:
        self._options.results.write_text(json.dumps(self.results))


def best_by_row(results: Sequence[Results]) -> dict[str, Results]:
    rows = dict.fromkeys(result["row"] for result in results)
    return {row: max((r for r in results if r["row"] == row), key=lambda r: r["tokens_per_second"]) for row in rows}


def print_table(results: Results) -> None:
    ours, theirs = best_by_row(results["ktray"]), best_by_row(results["llama.cpp"])
    headers = ["ktray", "llama.cpp", "ratio", "limit", "GPU GiB, ktray", "GPU GiB, llama.cpp", "llama.cpp's settings"]
    print(f"\n| {results['model']}, tok/s | {' | '.join(headers)} |\n{'|---' * (len(headers) + 1)}|")
    for row in ours | theirs:
        ktray, llama = ours.get(row), theirs.get(row)
        cells = [
            *(side and f"{side['tokens_per_second']:,.1f}" for side in (ktray, llama)),
            ktray and llama and f"{ktray['tokens_per_second'] / llama['tokens_per_second']:.2f}",
            ktray and ktray["limit"] and f"{ktray['limit']['tokens_per_second']:,.0f}",
            *(side and f"{side['gpu_bytes'] / 2**30:.1f}" for side in (ktray, llama)),
            llama and _settings(llama),
        ]
        print(f"| {row} | {' | '.join(cell or '' for cell in cells)} |", flush=True)


def _decode_name(sequences: int) -> str:
    return f"decode, {sequences} sequence{'s' * (sequences > 1)}"


def _prefill_name(length: int) -> str:
    return f"prefill of {length} tokens"


def _details(row: Results) -> str:
    limit = row["limit"]
    parts = [f"limit {limit['tokens_per_second']:,.0f} by {limit['bound_by']}"] if limit else []
    shown = [name for name in row if name.endswith(("_ms", "_used", "_uniform", "_rate", "_share"))]
    return ", ".join([*parts, *(f"{name} {row[name]:.2f}" for name in shown)])


def _settings(result: Results) -> str:
    context = result["context"]
    share = f", {context['cpu_share']:.0%} of misses on the CPU" if context["cache_bytes"] else ""
    return f"{result['load']}, {result['threads']} threads{share}"


if __name__ == "__main__":
    main()
