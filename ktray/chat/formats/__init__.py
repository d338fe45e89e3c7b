"""The ways in which models write tool calls. A new one is a file here, and a line below."""

from dataclasses import replace

from ktray.chat.calls.call_format import CallFormat
from ktray.chat.formats import deepseek_r1, deepseek_v31, glm, granite, hermes, kimi, qwen3_coder

# The first whose signature is in a template is that template's.
FORMATS = {
    "deepseek-r1": deepseek_r1.FORMAT,
    "deepseek-v3.1": deepseek_v31.FORMAT,
    "kimi": kimi.FORMAT,
    "glm": glm.FORMAT,
    "qwen3-coder": qwen3_coder.FORMAT,
    "granite": granite.FORMAT,
    "hermes": hermes.FORMAT,
}
MARKERS = frozenset(marker for each in FORMATS.values() for marker in each.markers)


def detect_format(template: str) -> CallFormat:
    found = next((each for each in FORMATS.values() if each.signature.search(template)), hermes.FORMAT)
    return next((replace(found, layout=layout) for text, layout in found.dialects.items() if text in template), found)
