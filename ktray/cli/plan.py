"""`ktray plan`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ktray.chat.codec import load_codec
from ktray.errors import format_bytes
from ktray.models.model import Model
from ktray.planner.hardware import probe_hardware
from ktray.planner.hardware_file import read_hardware
from ktray.planner.memory import Budget
from ktray.planner.plan import DeploymentPlan
from ktray.planner.planner import DoesNotFit, Planner
from ktray.planner.speed import estimate_speed
from ktray.settings import Settings, format_ranges
from ktray.weights.locate import locate_headers

_PARTS = ("weights", "experts", "cache", "kv", "workspaces", "overhead", "left")
_HEADINGS = {"kv": "KV", "workspaces": "scratch"}


def plan(
    settings: Settings,
    hardware: Annotated[Path | None, typer.Option(help="Plan for the machine that this YAML file describes.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    # So that `plan` can take the place of `serve` in any command line.
    host: Annotated[str | None, typer.Option(hidden=True)] = None,
    port: Annotated[int | None, typer.Option(hidden=True)] = None,
    verbose: Annotated[bool, typer.Option("--verbose", hidden=True)] = False,
) -> None:
    """Show where `ktray serve` would put a model, and how fast it should run. Reads only headers."""
    machine = read_hardware(hardware) if hardware else probe_hardware()
    with locate_headers(settings.model) as path:
        planner = Planner(Model(path, settings.rope_scaling), machine)
        load_codec(path, settings)  # so that what `serve` would refuse is refused here
    show = _print_json if as_json else _print_table
    try:
        show(describe(planner, planner.plan(settings)))
    except DoesNotFit as refusal:
        show(describe(planner, refusal.plan) | {"way_out": refusal.way_out})
        raise


def describe(planner: Planner, plan: DeploymentPlan) -> dict[str, Any]:
    """Sizes are in bytes."""
    memory = planner.memory(plan)
    speed = estimate_speed(plan, planner.sizes, planner.hardware, memory.host.left)
    gpus = []
    for gpu, budget in zip(dict.fromkeys(s.gpu for s in plan.stages if s.gpu), memory.gpus, strict=True):
        layers = [layer for stage in plan.stages if stage.gpu == gpu for layer in stage.layers]
        cached = max(stage.cached_experts for stage in plan.stages if stage.gpu == gpu)
        gpus.append(_sizes(budget) | {"card": gpu.name, "layers": layers, "cached_experts": cached})
    return {
        "model": plan.settings.served_name,
        "summary": plan.summary(),
        "fits": memory.fits,
        "context_length": plan.context_length,
        "kv_tokens": plan.kv_tokens,
        "chunk_size": plan.max_tokens,
        "max_batch_size": plan.max_sequences,
        "layer_split": [len(stage.layers) for stage in plan.stages],
        "gpu_expert_layers": plan.gpu_expert_layers,
        "gpus": gpus,
        "numa_nodes": [
            _sizes(budget) | {"cpus": sorted(shard.cpus), "layers": plan.host_expert_layers}
            for shard, budget in zip(plan.shards, memory.nodes, strict=True)
        ],
        "host": _sizes(memory.host) | {"layers": [] if gpus else [*range(plan.model.layers)]},
        "pinned": {"used": memory.pinned.used, "capacity": memory.pinned.capacity},
        "decode": {
            "tokens_per_second": speed.tokens_per_second,
            "expert_ms": 1000 * speed.experts,
            "stage_ms": 1000 * speed.stages,
            "other_ms": 1000 * speed.other,
            "host_bandwidth": speed.host_bandwidth,
        },
        "notes": plan.notes,
    }


def _sizes(budget: Budget) -> dict[str, Any]:
    return asdict(budget) | {"used": budget.used, "left": budget.left}


def _print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report))


def _print_table(report: dict[str, Any]) -> None:
    numbers = (Column(_HEADINGS.get(part, part), justify="right") for part in _PARTS)
    table = Table(
        Column("GiB", no_wrap=True), "layers", *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for row in (*report["gpus"], *report["numa_nodes"], report["host"] | {"name": "host, in all"}):
        table.add_row(row["name"], format_ranges(row["layers"]), *(f"{row[part] / 2**30:.2f}" for part in _PARTS))
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"{report['model']}: {report['summary']}")
    console.print(table)
    if report["gpus"]:
        used, capacity = map(format_bytes, report["pinned"].values())
        console.print(f"Pinned: {used} of the host's memory, with a limit of {capacity}")
    if report["fits"]:
        decode = report["decode"]
        console.print(
            f"Decode: roughly {decode['tokens_per_second']:.1f} tok/s, if RAM gives "
            f"{decode['host_bandwidth'] / 1e9:.0f} GB/s (ms a token: experts {decode['expert_ms']:.1f}, "
            f"stages {decode['stage_ms']:.1f}, other {decode['other_ms']:.1f})"
        )
    for note in report["notes"]:
        console.print(f"Note: {note}")
