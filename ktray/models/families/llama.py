"""Llama, Mistral and Mixtral, which is Mistral with experts. A GGUF calls them all `llama`."""

from ktray.models.config import Config
from ktray.models.family import Family, common_fields, dense_fields, read_gqa
from ktray.models.spec import ModelSpec
from ktray.ops.routing import Routing


def describe(config: Config) -> ModelSpec:
    feed_forward = dense_fields(config)
    if experts := config.count("num_experts", 0):
        routing = Routing(experts, config.count("num_experts_per_tok"))
        feed_forward = {"routing": routing, "expert_width": config.count("intermediate_size")}
    # A GGUF stores the rows of Q and K permuted, so that RoPE's pairs are neighbours.
    return ModelSpec(**common_fields(config), **feed_forward, attention=read_gqa(config, interleaved=config.is_gguf))


FAMILY = Family(
    model_types=("llama", "mistral", "mixtral"),
    gguf_architecture="llama",
    describe=describe,
    defaults={"mistral": {"sliding_window": 4096}, "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5}},
    safetensors_names={
        "ffn_gate_inp": ("block_sparse_moe.gate.weight",),
        "ffn_gate_exps": ("block_sparse_moe.experts.{}.w1.weight",),
        "ffn_down_exps": ("block_sparse_moe.experts.{}.w2.weight",),
        "ffn_up_exps": ("block_sparse_moe.experts.{}.w3.weight",),
    },
)
