"""What a model family must say about itself, and the parts of that which most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ktray.attention.spec import GqaSpec
from ktray.models.config import Config
from ktray.models.names import LayerNames
from ktray.models.rope import context_limit, read_rope
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in config.json
    gguf_architecture: str
    describe: Callable[[Config], ModelSpec]
    gguf_keys: Mapping[str, str] = field(default_factory=dict)  # beyond those in config.py
    safetensors_names: LayerNames = field(default_factory=dict)  # beyond those in names.py
    gguf_names: LayerNames = field(default_factory=dict)
    trained_lengths: Mapping[int, int] = field(default_factory=dict)  # by context limit, where that is longer
    # By model type, what transformers assumes of a key that config.json lacks, where that differs from ktray's default.
    defaults: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


def common_fields(config: Config, qkv_bias: bool = False) -> dict[str, Any]:
    config.expect("hidden_act", "silu")
    config.expect("mlp_bias", False)
    if not qkv_bias:
        config.expect("attention_bias", False)
    return {
        "layers": config.layers(),
        "hidden": config.count("hidden_size"),
        "vocab_size": config.count("vocab_size"),
        "context_length": _within_window(config, context_limit(config)),
        "norm_eps": config.number("rms_norm_eps", 1e-6),
        "tied_embeddings": config.expect("tie_word_embeddings", False, True),
        "qkv_bias": qkv_bias,
    }


def _within_window(config: Config, length: int) -> int:
    """Within its sliding window a model attends to everything, so that far ktray can follow it."""
    config.expect("use_sliding_window", False)
    if str(config.get("model_type")).startswith("qwen"):  # their configs name a window even when it is switched off
        return length
    return min(length, config.count("sliding_window", 0) or length)


def dense_fields(config: Config) -> dict[str, Any]:
    """Of a model without experts."""
    return {
        "routing": Routing(0, 0),
        "expert_width": 0,
        "dense_layers": range(config.layers()),
        "dense_width": config.count("intermediate_size"),
    }


def read_gqa(config: Config, interleaved: bool = False, scale: float | None = None) -> GqaSpec:
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // heads or None)
    rotated = config.count("rotary_dim", int(head_dim * min(config.number("partial_rotary_factor", 1.0), 1)))
    return GqaSpec(
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=head_dim**-0.5 if scale is None else scale,
        rope=read_rope(config, rotated, interleaved),
    )
