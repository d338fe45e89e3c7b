"""Decode and prefill with experts in host memory, for each way in which they can reach the GPU.

    python -m benchmarks.pinning MODEL.gguf [--rounds 2] [--ways pinned refused unpinned]

`refused` makes the driver turn down read-only memory. Each round starts one server for each way, since servers differ.
"""

import argparse
import os
from pathlib import Path
from unittest import mock

from ktray.cli.bench.measure import Workload, measure
from ktray.cli.spawn import spawned_server

_REFUSING = Path(__file__).resolve().parents[1] / "tests/support/no_read_only_pinning"
_SERVE = ["--gpu-expert-cache", "0", "--chunk-size", "4096", "--kv-tokens", "5120", "--max-batch-size", "1"]
_SERVE += ["--no-prefix-cache"]
_WAYS = ("pinned", "refused", "unpinned")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--ways", nargs="+", choices=_WAYS, default=_WAYS)
    options = parser.parse_args()
    print("| tok/s | decode | prefill of 512 | prefill of 4,096 | uploads, GB/s |\n|---|---|---|---|---|")
    for way in options.rounds * list(options.ways):
        paths = [str(_REFUSING)] * (way == "refused") + [os.environ.get("PYTHONPATH", "")]
        with (
            mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, paths))),
            spawned_server(options.model, _SERVE + ["--no-cuda-registration"] * (way == "unpinned")) as url,
        ):
            report = measure(url, Workload([512, 4096], [1], tokens=64, repeats=3))
        speeds = [f"{row.tokens_per_second:,.1f}" for row in (report.decode[0], *report.prefill)]
        print(f"| {way} | {' | '.join(speeds)} | {(report.rates.upload or 0) / 1e9:.1f} |", flush=True)


if __name__ == "__main__":
    main()
