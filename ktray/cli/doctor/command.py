"""Runs the checks and prints them."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ktray.cli.doctor import host
from ktray.cli.doctor.finding import Finding
from ktray.cli.doctor.gpus import check_gpus
from ktray.cli.doctor.software import check_software
from ktray.planner.hardware import probe_hardware

_COLOURS = {"ok": "green", "warning": "yellow", "error": "bold red"}


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False) -> None:
    """Check this machine, and say what to do about each problem. Fails only if `ktray serve` could not start."""
    hardware, root = probe_hardware(), Path("/")
    instruction_sets = host.check_instruction_sets()
    bandwidth = None if instruction_sets.status == "error" else host.host_bandwidth(hardware)
    findings = [
        instruction_sets,
        host.check_cores(hardware, root),
        host.check_numa(hardware),
        *host.check_page_placement(hardware),
        *([host.check_bandwidth(hardware, bandwidth)] if bandwidth else []),
        host.check_shared_memory(root),
        host.check_locked_memory(bool(hardware.usable_gpus)),
        host.check_wsl(hardware, root),
        *check_gpus(hardware),
        *check_software(bool(hardware.usable_gpus)),
    ]
    can_run = all(finding.status != "error" for finding in findings)
    if as_json:
        print(json.dumps({"can_run": can_run, "memory_bandwidth": bandwidth, "findings": [*map(asdict, findings)]}))
    else:
        Console().print(_table(findings))
        print("\nktray can run here." if can_run else "\nktray cannot run here until the errors are put right.")
    raise typer.Exit(0 if can_run else 1)


def _table(findings: list[Finding]) -> Table:
    table = Table.grid(Column(no_wrap=True), Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for finding in findings:
        text = Text(finding.found)
        if finding.remedy:
            text.append(f"\n{finding.remedy}", "italic")
        table.add_row(Text(finding.status, _COLOURS[finding.status]), finding.topic, text)
    return table
