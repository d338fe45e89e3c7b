"""Refuses a model with a setting that changes its results and that ktray does not apply.

In a GGUF every key under the architecture's name is about the computation, and so is every key among config.json's
RoPE settings, so there an unknown key is refused. The rest of config.json is mostly about training and tools, so there
only keys that are known to matter are refused.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ktray.errors import ModelError
from ktray.models.config import GGUF_KEYS
from ktray.weights.checkpoint import Checkpoint

_HARMLESS_IN_GGUF = {
    # These only repeat what the tensors' names and shapes show.
    *("vocab_size", "attention.value_length", "leading_dense_block_count", "tensor_data_layout"),
    *("expert_shared_count", "expert_shared_feed_forward_length"),
    # These matter only beyond a sliding window, or with a temperature_scale, which is refused.
    *("attention.sliding_window_pattern", "attention.temperature_length"),
    # Images have positions along several axes. For text all the axes agree, which is plain RoPE.
    *("rope.dimension_sections", "rope.mrope_section"),
    "attention.layer_norm_epsilon",  # every family's norms are RMS norms
    "use_parallel_residual",  # early converters wrote it for Qwen, and llama.cpp reads it only for other families
    "pooling_type",  # for embeddings
    "rope.scaling.finetuned",  # says how the model was trained
}
# The value at which each of these has no effect. Any other key has none when it is zero or false.
_NEUTRAL_IN_GGUF = {
    "attention.causal": True,
    "expert_group_count": 1,
    "expert_group_used_count": 1,
    "expert_gating_func": 1,  # softmax
    "expert_weights_scale": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism.hadamard."

_KNOWN_IN_ROPE = {
    *("type", "rope_type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    *("low_freq_factor", "high_freq_factor"),
    *("short_factor", "long_factor"),  # LongRoPE is refused by its type, unless --rope-scaling replaces it
    *("finetuned", "mrope_section", "mrope_interleaved"),  # harmless, as in a GGUF
}
_NEUTRAL_IN_ROPE = {"extrapolation_factor": 1}
# Features of other models, which turn up in files that borrow the model type of a family that ktray has.
_REFUSED_IN_CONFIG = {
    *("is_causal", "use_bidirectional_attention", "attention_chunk_size", "alibi", "llama_4_scaling"),
    *("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "swiglu_limit"),
    *("no_rope_layers", "rope_interleaved", "per_layer_config"),
}
_NEUTRAL_IN_CONFIG = {"is_causal": True}
_LAYER_TYPES = ("full_attention", "sliding_attention")


def refuse_unused_settings(checkpoint: Checkpoint, family_gguf_keys: Iterable[str]) -> None:
    metadata = checkpoint.metadata
    for key, value in _in_gguf(metadata, family_gguf_keys) if checkpoint.is_gguf else _in_config(metadata):
        raise ModelError(
            f"{checkpoint.path} sets {key} to {value!r:.80}, which ktray cannot apply; the model would answer wrongly "
            "without it, so use another file of this model"
        )


def _in_gguf(metadata: Mapping[str, Any], family_keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
    prefix, known = f"{metadata['general.architecture']}.", {*GGUF_KEYS.values(), *family_keys, *_HARMLESS_IN_GGUF}
    for key, value in metadata.items():
        if key.startswith(_ROTATED_WEIGHTS):
            yield key, value
        elif key.startswith(prefix) and (name := key.removeprefix(prefix)) not in known:
            value = value.tolist() if isinstance(value, np.ndarray) else value
            if _has_effect(name, value, _NEUTRAL_IN_GGUF):
                yield key, value


def _in_config(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _REFUSED_IN_CONFIG and _has_effect(key, value, _NEUTRAL_IN_CONFIG):
            yield key, value
        elif key == "layer_types" and isinstance(value, list):
            yield from ((key, kind) for kind in value if kind not in _LAYER_TYPES)
        elif key in ("rope_scaling", "rope_parameters") and value:
            if not isinstance(value, dict):
                yield key, value
                continue
            for name, setting in value.items():
                if name not in _KNOWN_IN_ROPE and _has_effect(name, setting, _NEUTRAL_IN_ROPE):
                    yield f"{key}.{name}", setting


def _has_effect(name: str, value: Any, neutral: Mapping[str, Any]) -> bool:
    return value not in (None, neutral[name]) if name in neutral else bool(value)
