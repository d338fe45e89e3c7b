"""DeepSeek-V2, V3 and R1, Kimi-K2 and GLM-4.7-Flash: latent attention, grouped routing and shared experts."""

from typing import Any

from ktray.attention.spec import MlaSpec
from ktray.models.config import Config
from ktray.models.family import Family, common_fields
from ktray.models.rope import read_rope, yarn_gain
from ktray.models.spec import LatentHeads, ModelSpec
from ktray.ops.routing import Routing

EXPERT_KEYS = {
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "norm_topk_prob": "expert_weights_norm",
    "routed_scaling_factor": "expert_weights_scale",
    "expert_gating_func": "expert_gating_func",
}
_GGUF_SOFTMAX, _GGUF_SIGMOID = 1, 2
# Most GGUFs in circulation are older than the keys for these settings. A model is known by how many experts it has
# and how many it chooses.
_PUBLISHED: dict[tuple[int, int], dict[str, float]] = {
    (160, 6): {"n_group": 8, "topk_group": 3},  # V2 and V2.5
    (256, 8): {"n_group": 8, "topk_group": 4},  # V3 and R1
    (384, 8): {"beta_fast": 1.0},  # Kimi-K2
}


def describe(config: Config) -> ModelSpec:
    config.expect("moe_layer_freq", 1)
    config.expect("partial_rotary_factor", 1.0)
    if config.is_gguf:
        config.assume(_PUBLISHED.get((config.count("num_experts"), config.count("num_experts_per_tok")), {}))
        sigmoid = config.has_tensor(f"blk.{config.count('first_k_dense_replace', 0)}.exp_probs_b.bias")
    else:
        sigmoid = config.get("model_type") != "deepseek_v2"
    heads = _latent_heads(config)
    return ModelSpec(
        **common_fields(config),
        **expert_fields(config, sigmoid),
        attention=_attention(config, heads),
        latent_heads=heads,
    )


def expert_fields(config: Config, sigmoid: bool) -> dict[str, Any]:
    """With `sigmoid`, V3's way of routing, else V2's. A GGUF may say otherwise."""
    if config.get("expert_gating_func"):
        sigmoid = config.expect("expert_gating_func", _GGUF_SOFTMAX, _GGUF_SIGMOID) == _GGUF_SIGMOID
    config.expect("scoring_func", "sigmoid" if sigmoid else "softmax")
    methods = ("noaux_tc",) if sigmoid else ("greedy", "group_limited_greedy")
    grouped = config.expect("topk_method", *methods) != "greedy" or config.is_gguf
    groups = config.count("n_group", 0) if grouped else 0
    width = config.count("moe_intermediate_size")
    return {
        "routing": Routing(
            experts=config.count("num_experts"),
            top_k=config.count("num_experts_per_tok"),
            sigmoid=sigmoid,
            normalise=bool(config.get("norm_topk_prob", sigmoid and not config.is_gguf)),
            scale=config.number("routed_scaling_factor", 1.0),
            groups=groups or 1,
            top_groups=config.count("topk_group", 1) if groups else 1,
            group_terms=2 if sigmoid else 1,
        ),
        "expert_width": width,
        "shared_width": width * config.count("n_shared_experts", 0),
        "dense_layers": range(_dense_layers(config)),
        "dense_width": config.count("intermediate_size"),
    }


def _dense_layers(config: Config) -> int:
    """How many layers come before the first with experts. transformers saves GLM-4.7-Flash with each layer's kind."""
    layers, kinds = config.layers(), config.get("mlp_layer_types")
    dense = min(kinds.count("dense") if isinstance(kinds, list) else config.count("first_k_dense_replace", 0), layers)
    config.expect("mlp_layer_types", ["dense"] * dense + ["sparse"] * (layers - dense))
    return dense


def _latent_heads(config: Config) -> LatentHeads:
    query_rank = config.count("q_lora_rank", 0)
    if not config.is_gguf:
        return LatentHeads(query_rank, config.count("qk_nope_head_dim"), config.count("v_head_dim"))
    # Newer files give the cache's sizes under the plain keys, and the heads' under keys of their own.
    key_dim = config.count("key_length_mla", config.count("head_dim")) - config.count("qk_rope_head_dim")
    return LatentHeads(query_rank, key_dim, config.count("value_length_mla", config.count("v_head_dim")))


def _attention(config: Config, heads: LatentHeads) -> MlaSpec:
    rope_dim = config.count("qk_rope_head_dim")
    # In a GGUF one number stands for both strengths, which all published models have equal. It includes YaRN's 0.1.
    both = config.number("yarn_log_multiplier", 0) / 0.1
    config.assume({"mscale": both, "mscale_all_dim": both})
    return MlaSpec(
        heads=config.count("num_attention_heads"),
        rank=config.count("kv_lora_rank"),
        rope_dim=rope_dim,
        scale=(heads.key_dim + rope_dim) ** -0.5 * yarn_gain(config, config.number("mscale_all_dim", 0)) ** 2,
        rope=read_rope(config, rope_dim, config.expect("rope_interleave", True, False)),
        head_sizes=(heads.key_dim, heads.value_dim),
    )


FAMILY = Family(
    model_types=("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite"),
    gguf_architecture="deepseek2",
    describe=describe,
    defaults={
        "deepseek_v3": {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        "glm4_moe_lite": {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8, "first_k_dense_replace": 1},
    },
    gguf_keys={
        **EXPERT_KEYS,
        "q_lora_rank": "attention.q_lora_rank",
        "kv_lora_rank": "attention.kv_lora_rank",
        "qk_rope_head_dim": "rope.dimension_count",
        "v_head_dim": "attention.value_length",
        "key_length_mla": "attention.key_length_mla",
        "value_length_mla": "attention.value_length_mla",
        "yarn_log_multiplier": "rope.scaling.yarn_log_multiplier",
    },
)
