"""GLM-4.5 and 4.6: DeepSeek-V3's experts, behind grouped-query attention that rotates half of each head."""

from ktray.models.config import Config
from ktray.models.families import deepseek
from ktray.models.family import Family, common_fields, read_gqa
from ktray.models.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    config.assume({"partial_rotary_factor": 0.5})
    if config.is_gguf:
        config.assume({"attention_bias": any(config.has_tensor(f"blk.0.attn_{part}.bias") for part in ("q", "qkv"))})
        config.assume({"use_qk_norm": config.has_tensor("blk.0.attn_q_norm.weight")})
    return ModelSpec(
        **common_fields(config, qkv_bias=config.expect("attention_bias", False, True)),
        **deepseek.expert_fields(config, sigmoid=True),
        attention=read_gqa(config),
        qk_norm=config.expect("use_qk_norm", False, True),
    )


FAMILY = Family(
    model_types=("glm4_moe",),
    gguf_architecture="glm4moe",
    describe=describe,
    defaults={"glm4_moe": {"rms_norm_eps": 1e-5}},
    gguf_keys=deepseek.EXPERT_KEYS,
    gguf_names={"ffn_norm": ("post_attention_norm.weight",)},
)
