"""Qwen3-MoE: grouped-query attention with normalised heads, and no shared expert."""

from ktray.models.config import Config
from ktray.models.family import Family, common_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing


def describe(config: Config) -> ModelSpec:
    config.expect("decoder_sparse_step", 1)
    config.expect("mlp_only_layers", [])
    return ModelSpec(
        **common_fields(config),
        attention=read_gqa(config),
        qk_norm=True,
        routing=Routing(
            config.count("num_experts"),
            config.count("num_experts_per_tok"),
            normalise=config.is_gguf or config.expect("norm_topk_prob", False, True),
        ),
        expert_width=config.count("moe_intermediate_size"),
    )


FAMILY = Family(
    model_types=("qwen3_moe",), gguf_architecture="qwen3moe", describe=describe, trained_lengths={40960: 32768}
)
