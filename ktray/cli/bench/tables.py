"""A report, for a terminal of 80 columns."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ktray.cli.bench.report import DecodeRow, PrefillRow, Report
from ktray.errors import format_bytes


def print_report(report: Report, console: Console) -> None:
    on_gpu = report.device != "cpu"
    where = f"{report.device}, using {format_bytes(report.gpu_bytes)} of GPU memory" if on_gpu else "the CPU"
    console.print(f"{report.model} on {where}\n", markup=False, highlight=False)
    tables = [_rates_table(report), _prefill_table(report), _decode_table(report)]
    tables += [_time_table(report, "GPU" if on_gpu else "stage"), _routing_table(report)]
    for table in tables:
        if table.row_count:
            console.print(table)


def _rates_table(report: Report) -> Table:
    rates = report.rates
    table = _table("Measured at start-up", "part", "GB/s", "10¹² operations/s")
    for part, read, operations in [
        ("CPU and host memory", rates.host_read, rates.host_operations),
        ("PCIe", rates.upload, 0),
        ("CPU and PCIe at once", rates.host_read_with_upload, 0),
        ("GPU and its memory", rates.gpu_read, rates.gpu_operations),
    ]:
        if read:
            table.add_row(part, f"{read / 1e9:,.1f}", f"{operations / 1e12:,.2f}" if operations else "")
    return table


def _prefill_table(report: Report) -> Table:
    table = _table(f"Prefill, in chunks of {report.work.chunk_size}", "tokens", "first token ms", *_SPEED_HEADERS)
    for row in report.prefill:
        table.add_row(str(row.tokens), f"{row.first_token_ms:,.1f}", *_speed(row))
    return table


def _decode_table(report: Report) -> Table:
    table = _table("Decode", "streams", *_SPEED_HEADERS)
    for row in report.decode:
        table.add_row(str(row.concurrency), *_speed(row))
    return table


def _time_table(report: Report, stage: str) -> Table:
    table = _table("A decode step, in ms", "streams", "total", "experts", stage, "exchange", "engine")
    for row in report.decode:
        times = row.step_ms, row.expert_ms, row.stage_ms, row.exchange_ms, row.engine_ms
        table.add_row(str(row.concurrency), *(f"{ms:.2f}" for ms in times))
    return table


def _routing_table(report: Report) -> Table:
    work = report.work
    title = "Experts in host memory, for a layer and decode step"
    sources = [f"from a cache\nof {work.cached_experts:.0f}", "read by\nthe GPU"] if work.gpus else []
    table = _table(title, "streams", "distinct\ntokens", "experts used\n(if uniform)", *sources)
    for row in report.decode if work.host_layers else []:
        table.add_row(
            str(row.concurrency),
            f"{row.distinct_tokens:.0%}",
            f"{row.experts_used:.1f} ({row.experts_if_uniform:.1f})",
            *([f"{row.hit_rate:.0%}", f"{row.uploaded_share:.0%}"] if sources else []),
        )
    return table


_SPEED_HEADERS = "tok/s", "limit", "reached", "limit set by"


def _speed(row: PrefillRow | DecodeRow) -> list[str]:
    cells = [f"{row.tokens_per_second:,.1f}"]
    if not row.limit:
        return [*cells, "", "", "not measured"]
    limit = row.limit.tokens_per_second
    return [*cells, f"{limit:,.1f}", f"{row.tokens_per_second / limit:.0%}", row.limit.bound_by]


def _table(title: str, *headers: str) -> Table:
    columns = (Column(header, justify="right") for header in headers)
    return Table(
        *columns, title=title, title_justify="left", min_width=len(title), box=box.SIMPLE_HEAD, collapse_padding=True
    )
