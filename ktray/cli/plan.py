"""`ktray plan`."""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ktray.chat.codec import load_codec
from ktray.cli.portable import portable
from ktray.cluster.environment import joining_environment
from ktray.errors import KtrayError, format_bytes
from ktray.models.model import Model
from ktray.planner.hardware import Hardware, probe_hardware
from ktray.planner.hardware_file import read_hardware
from ktray.planner.planner import DoesNotFit, Planner, hosts_for
from ktray.planner.report import describe
from ktray.settings import Settings, format_ranges
from ktray.weights.locate import locate_headers

_PARTS = ("weights", "experts", "cache", "kv", "workspaces", "overhead", "left")
_HEADINGS = {"kv": "KV", "workspaces": "scratch"}
_TIMES = {"expert_ms": "experts", "stage_ms": "stages", "other_ms": "other"}
_REMOTE_TIMES = {"remote_stage_ms": "remote stages", "remote_shard_ms": "remote shards"}
_WIDEST = 200


def plan(
    settings: Settings,
    hardware: Annotated[
        Path | None, typer.Option(help="Plan for the machine or cluster that this YAML file describes.")
    ] = None,
    address: Annotated[str | None, typer.Option(help="Plan for the nodes of this Ray cluster.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    # So that `plan` can take the place of `serve` in any command line.
    host: Annotated[str | None, typer.Option(hidden=True)] = None,
    port: Annotated[int | None, typer.Option(hidden=True)] = None,
    verbose: Annotated[bool, typer.Option("--verbose", hidden=True)] = False,
) -> None:
    """Show where `ktray serve` would put a model, and how fast it should run. Reads only headers."""
    if hardware and address:
        raise KtrayError("give either --hardware or --address")
    if address:
        _show_plan(settings, _nodes_at(address, settings), as_json)
    else:
        _show_plan(settings, read_hardware(hardware) if hardware else [probe_hardware()], as_json)


def _nodes_at(address: str, settings: Settings) -> list[Hardware]:
    os.environ.update(joining_environment(address))

    from ktray.cluster.local import join_ray
    from ktray.cluster.placement import cluster_hardware

    join_ray(address, verbose=False)
    return asyncio.run(cluster_hardware(portable(settings)))


def _show_plan(settings: Settings, hosts: Sequence[Hardware], as_json: bool) -> None:
    """A plan that does not fit is shown as well, before its refusal is raised."""
    with locate_headers(settings.model) as path:
        planner = Planner(Model(path, settings.rope_scaling), *hosts_for(settings, hosts))
        load_codec(path, settings)  # so that what `serve` would refuse is refused here
    show = _print_json if as_json else _print_table
    try:
        show(describe(planner.plan(settings), planner.cluster))
    except DoesNotFit as refusal:
        show(describe(refusal.plan, planner.cluster) | {"way_out": refusal.way_out})
        raise


def _print_json(report: dict[str, Any]) -> None:
    print(json.dumps(report))


def _print_table(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    table, several = _table(report), len(report["hosts"]) > 1
    # Long names of nodes must not squeeze the numbers out.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(_WIDEST)).maximum)
    console.print(f"{report['model']}: {report['summary']}")
    console.print(table)
    for host in report["hosts"]:
        if any(gpu["node"] == host["node"] for gpu in report["gpus"]):
            used, capacity = map(format_bytes, host["pinned"].values())
            console.print(f"Pinned: {used} of {host['name']}'s memory, with a limit of {capacity}")
    if report["fits"]:
        decode, parts = report["decode"], (_TIMES | _REMOTE_TIMES if several else _TIMES)
        times = ", ".join(f"{name} {decode[key]:.1f}" for key, name in parts.items())
        console.print(
            f"Decode: roughly {decode['tokens_per_second']:.1f} tok/s, if {'the slowest ' * several}RAM gives "
            f"{decode['host_bandwidth'] / 1e9:.0f} GB/s (ms a token: {times})"
        )
    for note in report["notes"]:
        console.print(f"Note: {note}")


def _table(report: dict[str, Any]) -> Table:
    numbers = (Column(_HEADINGS.get(part, part), justify="right") for part in _PARTS)
    table = Table(
        Column("GiB", no_wrap=True), "layers", *numbers, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for host in report["hosts"]:
        parts = [row for row in (*report["gpus"], *report["numa_nodes"]) if row["node"] == host["node"]]
        for row in (*parts, host | {"name": f"{host['name'].removeprefix('the ')}, in all"}):
            table.add_row(row["name"], format_ranges(row["layers"]), *(f"{row[part] / 2**30:.2f}" for part in _PARTS))
        table.add_section()
    return table
