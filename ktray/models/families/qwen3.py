"""Qwen3 and Qwen3-MoE: grouped-query attention with normalised heads, and no shared expert."""

from ktray.models.config import Config
from ktray.models.family import Family, common_fields, dense_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing

_TRAINED_LENGTHS = {40960: 32768}


def describe_dense(config: Config) -> ModelSpec:
    return ModelSpec(**common_fields(config), **dense_fields(config), attention=read_gqa(config), qk_norm=True)


def describe_moe(config: Config) -> ModelSpec:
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


DENSE = Family(("qwen3",), "qwen3", describe_dense, trained_lengths=_TRAINED_LENGTHS)
MOE = Family(("qwen3_moe",), "qwen3moe", describe_moe, trained_lengths=_TRAINED_LENGTHS)
