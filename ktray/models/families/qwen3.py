"""Qwen3 and Qwen3-MoE: grouped-query attention with normalised heads, and no shared expert."""

from ktray.models.config import Config
from ktray.models.families.qwen2 import TRAINED_LENGTHS
from ktray.models.family import Family, common_fields, dense_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing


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
            normalise=config.expect("norm_topk_prob", config.is_gguf, not config.is_gguf),
        ),
        expert_width=config.count("moe_intermediate_size"),
    )


DENSE = Family(("qwen3",), "qwen3", describe_dense, trained_lengths=TRAINED_LENGTHS)
MOE = Family(
    model_types=("qwen3_moe",),
    gguf_architecture="qwen3moe",
    describe=describe_moe,
    gguf_keys={"norm_topk_prob": "norm_top_k_prob"},  # only Ollama's converter writes it
    trained_lengths=TRAINED_LENGTHS,
)
