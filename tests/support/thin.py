"""The downloads of `sparse`, thin enough to run: the same layers, head sizes, types and shards, with random weights."""

import itertools
from dataclasses import replace

import numpy as np

from ktray.cli.bench.shapes import deepseek_v3
from ktray.weights.quant import QUANT_TYPES
from tests.support.blocks import random_weight
from tests.support.sparse import DOWNLOADS, qwen3_moe, with_joint_kv_b, write_split

_VOCABULARY = 512
_HEADS, _EXPERTS = 4, 16
_WIDTH = 256  # one block of a K type
_WEIGHT_SIZE = 0.02


def write_thin(folder, name):
    """`name` is a key of `DOWNLOADS`. Returns the first shard."""
    _, matrix_type, shards = DOWNLOADS[name]
    seeds = itertools.count()

    def content(tensor, dimensions, kind):
        if len(dimensions) == 1:
            return np.full(dimensions, "norm" in tensor, np.float32).tobytes()
        size = 1.0 if tensor == "token_embd.weight" else _WEIGHT_SIZE
        return random_weight(QUANT_TYPES[kind.name], *dimensions, seed=next(seeds), size=size).data.tobytes()

    return write_split(folder / name, replace(_SHAPES[name], vocab_size=_VOCABULARY), matrix_type, shards, content)


def _deepseek_v3():
    real = deepseek_v3(None)
    heads, experts = real.settings["attention.head_count"], real.settings["expert_count"]
    widths = {real.hidden, *(real.settings[key] for key in ("feed_forward_length", "expert_feed_forward_length"))}
    widths.add(real.settings["attention.q_lora_rank"])

    def thinned(name, dimensions):
        dimensions = [_WIDTH if size in widths else size for size in dimensions]
        if name.startswith(("attn_q_b", "attn_k_b", "attn_v_b")):
            dimensions[0] = dimensions[0] * _HEADS // heads
        elif name.startswith("attn_output"):
            dimensions[1] = dimensions[1] * _HEADS // heads
        elif "_exps" in name or name.startswith(("ffn_gate_inp", "exp_probs_b")):
            dimensions[0] = dimensions[0] * _EXPERTS // experts
        return tuple(dimensions)

    settings = dict.fromkeys(("feed_forward_length", "expert_feed_forward_length", "attention.q_lora_rank"), _WIDTH)
    settings |= {"attention.head_count": _HEADS, "expert_count": _EXPERTS}
    settings |= {"expert_group_count": 4, "expert_group_used_count": 3}
    layers = [{name: thinned(name, dimensions) for name, dimensions in layer.items()} for layer in real.layers]
    return replace(real, hidden=_WIDTH, settings=real.settings | settings, layers=layers)


_SHAPES = {
    "R1-UD-IQ1_S": with_joint_kv_b(_deepseek_v3()),
    "R1-UD-Q2_K_XL": _deepseek_v3(),
    "Qwen3-235B-A22B-Q4_K_M": qwen3_moe(94, _WIDTH, heads=_HEADS, kv_heads=1, experts=_EXPERTS, width=_WIDTH),
}
