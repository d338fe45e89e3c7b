"""DeepSeek-R1 and V3: the markers of V3.1, with a type before the name and a fence around the arguments."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ktray.chat.calls.call_format import Layout, Mark
from ktray.chat.formats import deepseek_v31
from ktray.chat.formats.deepseek_v31 import CALL, CALL_END, SECTION, SECTION_END, SEPARATOR, marker


def _results(texts: Sequence[str], mark: Mark) -> list[dict[str, str]]:
    """As a user's turn, since only that is followed by a generation prompt, and so by reasoning."""
    words = ("outputs begin", "output begin", "output end", "outputs end")
    opening, before, after, closing = (mark(marker(each)) for each in words)
    return [{"role": "user", "content": opening + "\n".join(before + text + after for text in texts) + closing}]


FORMAT = replace(
    deepseek_v31.FORMAT,
    signature=re.compile(f"{SEPARATOR}.{{0,200}}```json", re.DOTALL),
    layout=Layout(f"{CALL}function{SEPARATOR}", "\n```json\n", f"\n```{CALL_END}", SECTION, "\n", SECTION_END),
    results=_results,
    own_history=True,  # they open only the first turn's calls and results, and repeat a turn that also has content
    variables={"enable_thinking": True},  # without it, some close the think block at once
)
