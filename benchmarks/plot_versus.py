"""Draws results of `benchmarks.versus_llama` as an SVG, with a panel for each model.

    python -m benchmarks.plot_versus docs/performance.svg "Qwen3-30B-A3B=qwen.json" "DeepSeek-V3=deepseek.json"

Rows differ a hundredfold in speed, so each is scaled to its own longest bar, and the bars carry their figures.
"""

import argparse
import json
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.versus_llama import Results, best_by_row

COLOURS = {"llama.cpp": "#e08a2e", "ktray": "#2368b5", "limit": "#c9ced6"}
MARGIN, LABELS, BAR, FIGURES = 14, 150, 200, 120  # widths
TOP, ROW, THICKNESS = 66, 48, 12  # heights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("panels", nargs="+", metavar="TITLE=JSON")
    options = parser.parse_args()
    panels = (panel.rpartition("=") for panel in options.panels)
    options.output.write_text(
        plot({title or path: speeds(json.loads(Path(path).read_text())) for title, _, path in panels})
    )


def speeds(results: Results) -> dict[str, dict[str, float]]:
    """By row and bar, for the rows that both sides ran."""
    ours, theirs = best_by_row(results["ktray"]), best_by_row(results["llama.cpp"])
    bars = {row: (theirs[row], ours[row], ours[row]["limit"]) for row in ours if row in theirs}
    return {
        row: {name: side["tokens_per_second"] for name, side in zip(COLOURS, sides, strict=True) if side}
        for row, sides in bars.items()
    }


def plot(panels: dict[str, dict[str, dict[str, float]]]) -> str:
    rows = [*dict.fromkeys(row for panel in panels.values() for row in panel)]
    width, height = MARGIN + LABELS + len(panels) * (BAR + FIGURES), TOP + len(rows) * ROW
    parts = [f'<rect width="{width}" height="{height}" fill="white"/>', _text(MARGIN, 24, "tokens a second")]
    for index, (name, colour) in enumerate(COLOURS.items()):
        x = MARGIN + LABELS + 90 * index
        parts += [_bar(x, 14, THICKNESS, colour), _text(x + THICKNESS + 5, 24, name)]
    parts += [_text(MARGIN, TOP + index * ROW + 2 * THICKNESS - 1, row) for index, row in enumerate(rows)]
    for column, (title, panel) in enumerate(panels.items()):
        x = MARGIN + LABELS + column * (BAR + FIGURES)
        parts.append(_text(x, TOP - 12, title, bold=True))
        for row, bars in panel.items():
            parts += _bars(x, TOP + rows.index(row) * ROW, bars)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _bars(x: float, top: float, bars: dict[str, float]) -> Iterator[str]:
    for index, (name, speed) in enumerate(bars.items()):
        y, length = top + index * (THICKNESS + 1), BAR * speed / max(bars.values())
        figure = f"{speed:,.0f}" if speed >= 100 else f"{speed:.1f}"
        if name == "ktray":
            figure += f" ({speed / bars['llama.cpp']:.2f}\N{MULTIPLICATION SIGN})"
        yield _bar(x, y, length, COLOURS[name])
        yield _text(x + length + 4, y + THICKNESS - 2, figure, bold=name == "ktray")


def _bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.1f}" height="{THICKNESS}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.0f}" y="{y:.0f}"{weight}>{escape(text)}</text>'


if __name__ == "__main__":
    main()
