"""Llama, Mistral and Mixtral, which is Mistral with experts. A GGUF calls them all `llama`."""

from dataclasses import replace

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
    spec = ModelSpec(**common_fields(config), **feed_forward, attention=read_gqa(config, interleaved=config.is_gguf))
    # Within its sliding window a model attends to everything, so that far ktray can follow it.
    return replace(spec, context_length=min(spec.context_length, config.count("sliding_window", spec.context_length)))


FAMILY = Family(
    model_types=("llama", "mistral", "mixtral"),
    gguf_architecture="llama",
    describe=describe,
    safetensors_names={
        "ffn_gate_inp": ("block_sparse_moe.gate.weight",),
        "ffn_gate_exps": ("block_sparse_moe.experts.{}.w1.weight",),
        "ffn_down_exps": ("block_sparse_moe.experts.{}.w2.weight",),
        "ffn_up_exps": ("block_sparse_moe.experts.{}.w3.weight",),
    },
)
