"""Qwen2, Qwen2.5 and Qwen2-MoE: biased queries, keys and values, and a shared expert with a gate of its own."""

from ktray.models.config import Config
from ktray.models.family import Family, common_fields, dense_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing

# Qwen2 to Qwen3 are trained on 32K tokens. Some of their files state 40K, which adds room for an answer, and some state
# the 128K that YaRN reaches, with or without its settings.
TRAINED_LENGTHS = {40960: 32768, 131072: 32768}


def describe_dense(config: Config) -> ModelSpec:
    return ModelSpec(**common_fields(config, qkv_bias=True), **dense_fields(config), attention=read_gqa(config))


def describe_moe(config: Config) -> ModelSpec:
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    top_k, total_width = config.count("num_experts_per_tok"), config.count("intermediate_size")
    return ModelSpec(
        **common_fields(config, qkv_bias=config.expect("qkv_bias", True, False)),
        attention=read_gqa(config),
        routing=Routing(config.count("num_experts"), top_k, normalise=config.expect("norm_topk_prob", False, True)),
        # The first GGUFs record neither width.
        expert_width=config.count("moe_intermediate_size", total_width // top_k),
        shared_width=config.count("shared_expert_intermediate_size", total_width),
        shared_gate=True,
    )


DENSE = Family(("qwen2",), "qwen2", describe_dense, trained_lengths=TRAINED_LENGTHS)
MOE = Family(
    model_types=("qwen2_moe",),
    gguf_architecture="qwen2moe",
    describe=describe_moe,
    trained_lengths=TRAINED_LENGTHS,
    gguf_keys={"shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    safetensors_names={
        "ffn_gate_inp_shexp": ("mlp.shared_expert_gate.weight",),
        **{f"ffn_{part}_shexp": (f"mlp.shared_expert.{part}_proj.weight",) for part in ("gate", "up", "down")},
    },
)
