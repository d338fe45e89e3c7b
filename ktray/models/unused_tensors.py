"""Finds the tensors that a model's files hold and ktray would leave out."""

import re
from collections.abc import Set

from ktray.weights.checkpoint import Checkpoint

_HARMLESS = re.compile(
    r"""
    rope_freqs\.weight  # read with the settings
    | .*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)  # RoPE's tables, which follow from the settings
    | .*(\.(input|activation|q|k|v|kv)|_proj\.output)_scale  # for servers that round activations or KV to FP8
    | (model\.)?mtp\..*  # multi-token prediction
    | v_head\..*  # the value head of reinforcement learning
    """,
    re.VERBOSE,
)
_IN_LAYER = re.compile(r"((?:blk|model\.layers)\.(\d{1,9})\.)(.*)")
_EXPERT_NUMBER = re.compile(r"\.\d+\.")
_PREDICTION_MARKS = ("eh_proj.weight", "nextn.eh_proj.weight")


def unused_tensors(checkpoint: Checkpoint, used: Set[str], layers: int, prediction_layers: int) -> list[str]:
    """`used` has "{}" in place of an expert's number. Layers for multi-token prediction follow the model's own."""

    def is_accounted_for(name: str) -> bool:
        if match := _IN_LAYER.fullmatch(name):
            prefix, number, rest = match.groups()
            if int(number) >= layers:
                is_marked = any(prefix + mark in checkpoint.tensors for mark in _PREDICTION_MARKS)
                return is_marked or int(number) < layers + prediction_layers
            name = prefix + _EXPERT_NUMBER.sub(".{}.", rest)
        return name in used or bool(_HARMLESS.fullmatch(name))

    return [name for name in checkpoint.tensors.stored_names() if not is_accounted_for(name)]
