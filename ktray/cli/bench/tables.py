"""A report, for a terminal of 80 columns."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ktray.cli.bench.report import Report
from ktray.errors import format_bytes


def print_report(report: Report, console: Console) -> None:
    on_gpu = report.device != "cpu"
    where = f"{report.device}, using {format_bytes(report.gpu_bytes)} of GPU memory" if on_gpu else "the CPU"
    console.print(f"{report.model} on {where}\n", markup=False, highlight=False)
    if report.prefill:
        console.print(_prefill_table(report))
    if report.decode:
        console.print(_decode_table(report, "GPU" if on_gpu else "stage"))


def _prefill_table(report: Report) -> Table:
    table = _table("Prefill", "tokens", "tok/s", "first token ms")
    for row in report.prefill:
        table.add_row(str(row.tokens), f"{row.tokens_per_second:,.1f}", f"{row.first_token_ms:,.1f}")
    return table


def _decode_table(report: Report, stage: str) -> Table:
    times = (f"{part}\nms" for part in ("step", "experts", stage, "other"))
    table = _table("Decode", "streams", "tok/s", *times, "experts read\n(if uniform)", "distinct\ntokens")
    for row in report.decode:
        table.add_row(
            str(row.concurrency),
            f"{row.tokens_per_second:,.1f}",
            *(f"{ms:.2f}" for ms in (row.step_ms, row.expert_ms, row.stage_ms, row.other_ms)),
            f"{row.experts_read:.1f} ({row.experts_if_uniform:.1f})",
            f"{row.distinct_tokens:.0%}",
        )
    return table


def _table(title: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(*columns, title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
