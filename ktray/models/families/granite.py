"""Granite-MoE: every layer has experts, and four multipliers scale the usual blocks."""

from ktray.models.config import Config
from ktray.models.family import Family, common_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing


def describe(config: Config) -> ModelSpec:
    return ModelSpec(
        **common_fields(config),
        # A GGUF stores the rows of Q and K permuted, so that RoPE's pairs are neighbours.
        attention=read_gqa(config, interleaved=config.is_gguf, scale=config.number("attention_multiplier", 1.0)),
        routing=Routing(config.count("num_experts"), config.count("num_experts_per_tok")),
        expert_width=config.count("intermediate_size"),
        shared_width=config.count("shared_intermediate_size", 0),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


FAMILY = Family(
    model_types=("granitemoe",),
    gguf_architecture="granitemoe",
    describe=describe,
    gguf_keys={
        "attention_multiplier": "attention.scale",
        "embedding_multiplier": "embedding_scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
        "shared_intermediate_size": "expert_shared_feed_forward_length",
    },
    safetensors_names={
        "ffn_gate_inp": ("block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"),
        "ffn_gate_up_exps": ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        "ffn_down_exps": ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    },
)
