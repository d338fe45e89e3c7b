"""The command line of `ktray bench`."""

import json
import signal
import sys
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from ktray.cli.bench.blocks import BLOCK_TYPES
from ktray.cli.bench.measure import Workload, measure
from ktray.cli.bench.shapes import SHAPES
from ktray.cli.bench.synthetic import write_synthetic
from ktray.cli.bench.tables import print_report
from ktray.cli.spawn import spawned_server
from ktray.errors import KtrayError, format_bytes


def bench(
    ctx: typer.Context,
    target: Annotated[str, typer.Argument(help="A running server's URL, or a model to serve meanwhile.")],
    prefill: Annotated[str, typer.Option(help="Prompt lengths, or '' for none.")] = "128,512",
    concurrency: Annotated[str, typer.Option(help="Streams that decode at once, or '' for none.")] = "1,8",
    tokens: Annotated[int, typer.Option(min=8, help="Tokens that each stream generates.")] = 64,
    repeats: Annotated[int, typer.Option(min=1, help="Runs per row; the median one is shown.")] = 3,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    synthetic: Annotated[
        str | None,
        typer.Option(help=f"First write the target as a random GGUF of this shape: {', '.join(SHAPES)}."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Layers of the synthetic model.")] = None,
    expert_type: Annotated[
        str | None,
        typer.Option(help=f"The type of its routed experts: {', '.join(BLOCK_TYPES)}. Default: as in Q4_K_M."),
    ] = None,
    write_only: Annotated[bool, typer.Option("--write-only", help="Stop once the file is written.")] = False,
) -> None:
    """Measure speed over HTTP, beside what the machine allows. After a model, other options go to `ktray serve`."""
    workload = Workload(_counts("--prefill", prefill), _counts("--concurrency", concurrency), tokens, repeats)
    is_url = target.startswith(("http://", "https://"))
    if target.startswith("-"):
        raise KtrayError(f"put the URL or the model before {target}")
    if ctx.args and (is_url or write_only):
        raise KtrayError(f"bench does not know {' '.join(ctx.args)}, and starts no server that could take it")
    if synthetic is None and (layers or expert_type or write_only):
        raise KtrayError("--layers, --expert-type and --write-only need --synthetic")
    if synthetic is not None:
        if is_url or not target.endswith(".gguf"):
            raise KtrayError(f"--synthetic writes a file, so the target must be a new .gguf path, not {target}")
        _write(Path(target), synthetic, layers, expert_type)
    if write_only:
        return

    with nullcontext(target) if is_url else spawned_server(target, ctx.args) as url:
        report = measure(url, workload)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        print_report(report, Console())


def _counts(option: str, text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise KtrayError(f"{option} takes positive whole numbers with commas between them, not {text!r}")
    return [int(part) for part in parts]


def _write(path: Path, shape: str, layers: int | None, expert_type: str | None) -> None:
    # By default SIGTERM skips all cleaning up, which would strand gigabytes.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Console(stderr=True).status("Writing random weights"):
            write_synthetic(path, shape, layers, expert_type)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"Wrote {path}, {format_bytes(path.stat().st_size)}", file=sys.stderr)
