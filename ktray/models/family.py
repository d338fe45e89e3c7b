"""What a model family must say about itself, and the parts of that which most families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ktray.attention.spec import GqaSpec
from ktray.models.config import Config
from ktray.models.rope import read_rope
from ktray.models.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # in config.json
    gguf_architecture: str
    describe: Callable[[Config], ModelSpec]
    gguf_keys: Mapping[str, str] = field(default_factory=dict)  # beyond those in config.py
    safetensors_names: Mapping[str, str] = field(default_factory=dict)  # where they differ from names.py
    trained_lengths: Mapping[int, int] = field(default_factory=dict)  # by context limit, where that is longer


def common_fields(config: Config) -> dict[str, Any]:
    config.expect("hidden_act", "silu")
    for unsupported in ("attention_bias", "mlp_bias", "use_sliding_window"):
        config.expect(unsupported, False)
    return {
        "layers": config.count("num_hidden_layers"),
        "hidden": config.count("hidden_size"),
        "vocab_size": config.count("vocab_size"),
        "context_length": config.count("max_position_embeddings"),
        "norm_eps": config.number("rms_norm_eps", 1e-6),
        "tied_embeddings": config.expect("tie_word_embeddings", False, True),
    }


def read_gqa(config: Config, interleaved: bool = False, scale: float | None = None) -> GqaSpec:
    heads = config.count("num_attention_heads")
    head_dim = config.count("head_dim", config.count("hidden_size") // heads)
    return GqaSpec(
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=head_dim**-0.5 if scale is None else scale,
        rope=read_rope(config, head_dim, interleaved),
    )
