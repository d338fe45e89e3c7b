"""ktray knows a tensor by its role, which is its usual GGUF name. These are the names that files give the roles."""

from collections.abc import Mapping

from ktray.weights.checkpoint import Checkpoint

# What follows a layer's prefix, in each layout that there is. With "{}", each expert has a tensor of its own.
LayerNames = Mapping[str, tuple[str, ...]]

_MODEL_NAMES = {
    "token_embd": "model.embed_tokens.weight",
    "output_norm": "model.norm.weight",
    "output": "lm_head.weight",
}
_SAFETENSORS: LayerNames = {
    "attn_norm": ("input_layernorm.weight",),
    **{f"attn_{part}": (f"self_attn.{part}_proj.weight",) for part in ("q", "k", "v", "q_a", "q_b", "kv_b")},
    **{f"attn_{part}_bias": (f"self_attn.{part}_proj.bias",) for part in "qkv"},
    **{f"attn_{part}_norm": (f"self_attn.{part}_norm.weight",) for part in "qk"},
    **{f"attn_{part}_norm": (f"self_attn.{part}_layernorm.weight",) for part in ("q_a", "kv_a")},
    "attn_kv_a_mqa": ("self_attn.kv_a_proj_with_mqa.weight",),
    "attn_output": ("self_attn.o_proj.weight",),
    "ffn_norm": ("post_attention_layernorm.weight",),
    **{f"ffn_{part}": (f"mlp.{part}_proj.weight",) for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": (f"mlp.shared_experts.{part}_proj.weight",) for part in ("gate", "up", "down")},
    "ffn_gate_inp": ("mlp.gate.weight",),
    "exp_probs_b": ("mlp.gate.e_score_correction_bias",),
    "ffn_gate_exps": ("mlp.experts.{}.gate_proj.weight",),
    "ffn_up_exps": ("mlp.experts.{}.up_proj.weight",),
    "ffn_gate_up_exps": ("mlp.experts.gate_up_proj",),
    "ffn_down_exps": ("mlp.experts.{}.down_proj.weight", "mlp.experts.down_proj"),
}
_GGUF: LayerNames = {
    **{f"attn_{part}_bias": (f"attn_{part}.bias",) for part in ("q", "k", "v", "qkv")},
    "exp_probs_b": ("exp_probs_b.bias",),
    # Files from before April 2024, which most of Mixtral's are, do not stack their experts.
    **{f"ffn_{part}_exps": (f"ffn_{part}_exps.weight", f"ffn_{part}.{{}}.weight") for part in ("gate", "up", "down")},
}


class Names:
    def __init__(self, checkpoint: Checkpoint, own: LayerNames) -> None:
        """`own` has the family's names in this checkpoint's format, which are tried before the usual ones."""
        self._checkpoint, self._own = checkpoint, own

    def of(self, role: str, layer: int | None) -> str:
        """The name that the checkpoint uses. If it lacks the tensor, the likeliest name."""
        is_gguf = self._checkpoint.is_gguf
        if layer is None:
            return f"{role}.weight" if is_gguf else _MODEL_NAMES[role]
        prefix, usual = (f"blk.{layer}.", _GGUF) if is_gguf else (f"model.layers.{layer}.", _SAFETENSORS)
        names = [prefix + name for name in (*self._own.get(role, ()), *usual.get(role, (f"{role}.weight",)))]
        return next((name for name in names if name.format(0) in self._checkpoint.tensors), names[0])
