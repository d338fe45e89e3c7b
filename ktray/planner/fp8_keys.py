"""Refuses FP8 KV for a model whose keys have large biases, as some of Qwen2's do.

Rounding to E4M3 errs in proportion to a value. A bias of 170 in a key therefore drowns what the token put into that
channel, and the query's bias multiplies the error. With such biases added to three of SmolLM2's layers, FP8 cost it a
mean KL of 0.02 where the estimate below was 1, 0.16 where it was 2 and 1.3 where it was 28, against 0.007 without them.
"""

import numpy as np

from ktray.attention.spec import GqaSpec
from ktray.errors import PlanError
from ktray.models.model import Model

_E4M3_ERROR = 0.026  # of a value, as a root mean square
_MOST_SCORE_ERROR = 1.0  # in an attention score, before the softmax


def check_fp8_keys(model: Model) -> None:
    """Reads only the biases. A hub model's headers give zeros for them, so it is refused once it is on disk."""
    spec = model.spec.attention
    if not isinstance(spec, GqaSpec) or not model.spec.qkv_bias or model.spec.qk_norm:
        return
    for layer in range(model.spec.layers):
        weights = model.layer(layer)
        queries, keys = (weights[f"attn_{x}_bias"].to_floats().reshape(spec.kv_heads, -1, spec.head_dim) for x in "qk")
        # A query's channel is taken to be at least 1, since the token adds to it as well.
        errors = np.linalg.norm(np.maximum(1, np.abs(queries)) * keys, axis=-1) * _E4M3_ERROR * spec.scale
        if errors.max() > _MOST_SCORE_ERROR:
            raise PlanError(
                f"--kv-dtype fp8 would spoil this model's answers: the keys of layer {layer} have a bias of up to "
                f"{np.abs(keys).max():.0f}, and rounding them would move attention scores by about {errors.max():.1f}; "
                "use --kv-dtype float16"
            )
