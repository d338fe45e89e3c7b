"""Converts between a published checkpoint and GGUF, by llama.cpp's conventions and without ktray's loader.

A checkpoint is a config.json as a dict, and float32 arrays under their published names.
"""

from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ARCHITECTURES = {
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "deepseek_v2": "deepseek2",
    "deepseek_v3": "deepseek2",
    "kimi_k2": "deepseek2",
    "glm4_moe_lite": "deepseek2",
    "glm4_moe": "glm4moe",
    "qwen2_moe": "qwen2moe",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "llama": "llama",
    "mistral": "llama",
    "mixtral": "llama",
}

_GLOBAL_NAMES = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_BIAS_NAMES = {
    "mlp.gate.e_score_correction_bias": "exp_probs_b",
    **{f"self_attn.{letter}_proj.bias": f"attn_{letter}" for letter in "qkv"},
}
MIXTRAL_PARTS = {"gate": "w1", "down": "w2", "up": "w3"}


def write_gguf(path, config, tensors, matrix_type, add_tokenizer=None):
    """`matrix_type(GGUF name, columns)` names a matrix's type. Vectors and routers are always F32."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]])
    _add_settings(writer, config)
    if add_tokenizer:
        add_tokenizer(writer)
    else:
        writer.add_tokenizer_model("none")
    for name, slot in (_slots(config, tensors) | _extra_slots(config, tensors)).items():
        exact = len(slot.shape) == 1 or "ffn_gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if exact else matrix_type(name, slot.shape[-1])]
        writer.add_tensor(name, _encode(slot.read(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def load_gguf_into(path, config, tensors):
    """Overwrites the checkpoint's arrays with the file's dequantised weights."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    slots = _slots(config, tensors)
    assert stored.keys() == slots.keys() | _extra_slots(config, tensors).keys()
    for name, slot in slots.items():
        slot.write(gguf.dequantize(stored[name].data, stored[name].tensor_type))


def transformers_model(config, tensors):
    """The checkpoint as a float32 model. Every array must find its place, and every place an array."""
    parsed = parse_config(config)
    model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(parsed)].from_pretrained(
        None,
        config=parsed,
        state_dict={name: torch.from_numpy(values) for name, values in tensors.items()},
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def transformers_logits(model, tokens):
    with torch.inference_mode():
        return model(torch.tensor([[int(token) for token in tokens]]), use_cache=False).logits[0].numpy()


def parse_config(config):
    # transformers adds keys to the nested dicts that it is given.
    copied = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    if config["model_type"] == "kimi_k2":
        copied["model_type"] = "deepseek_v3"  # its own code is DeepSeek's
    return transformers.AutoConfig.for_model(**copied)


def expert_count(config):
    return max(config.get(key, 0) for key in ("num_local_experts", "num_experts", "n_routed_experts"))


def head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


@dataclass(frozen=True)
class _Slot:
    """A GGUF tensor as views of checkpoint arrays, so that one description serves both directions."""

    views: list
    shape: tuple

    @classmethod
    def of(cls, view):
        return cls([view], view.shape)

    def read(self):
        return np.stack(self.views).reshape(self.shape)

    def write(self, values):
        for view, part in zip(self.views, values.reshape(-1, *self.views[0].shape), strict=True):
            view[...] = part


def _slots(config, tensors):
    slots = {new: _Slot.of(tensors[old]) for old, new in _GLOBAL_NAMES.items() if old in tensors}
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}."
        arrays = {
            name.removeprefix(prefix).removesuffix(".weight"): values
            for name, values in tensors.items()
            if name.startswith(prefix)
        }
        slots |= {f"blk.{layer}.{name}.weight": slot for name, slot in _layer_slots(config, arrays).items()}
        slots |= {f"blk.{layer}.{new}.bias": _Slot.of(arrays[old]) for old, new in _BIAS_NAMES.items() if old in arrays}
    return slots


def _extra_slots(config, tensors):
    """What a GGUF holds and transformers does not."""
    slots, layers, hidden = {}, config["num_hidden_layers"], config["hidden_size"]
    if (config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        stretched, _ = ROPE_INIT_FUNCTIONS["llama3"](parse_config(config))
        plain = config["rope_theta"] ** -np.linspace(0, 1, len(stretched), endpoint=False)
        slots["rope_freqs.weight"] = _Slot.of(np.float32(plain / stretched.numpy()))
    if config.get("num_nextn_predict_layers"):
        last = f"blk.{layers - 1}."
        extra = {name.removeprefix(last): slot for name, slot in _slots(config, tensors).items() if last in name}
        extra["nextn.eh_proj.weight"] = _Slot.of(np.tile(tensors["lm_head.weight"][:hidden], 2))
        extra |= {f"nextn.{name}.weight": _Slot.of(tensors["model.norm.weight"]) for name in ("enorm", "hnorm")}
        slots |= {f"blk.{layers}.{name}": slot for name, slot in extra.items()}
    return slots


def _layer_slots(config, arrays):
    slots = {new: _Slot.of(arrays[old]) for old, new in _LAYER_NAMES.items() if old in arrays}
    for part, number in MIXTRAL_PARTS.items():
        name = f"mlp.experts.{{}}.{part}_proj" if "mlp.gate" in arrays else f"block_sparse_moe.experts.{{}}.{number}"
        if name.format(0) in arrays:
            views = [arrays[name.format(expert)] for expert in range(expert_count(config))]
            slots[f"ffn_{part}_exps"] = _Slot(views, (len(views), *views[0].shape))
    if config["model_type"] == "granitemoe":
        slots["ffn_gate_exps"], slots["ffn_up_exps"] = map(
            _Slot.of, np.split(arrays["block_sparse_moe.input_linear"], 2, axis=1)
        )
    if config["model_type"] == "glm4_moe":
        slots["post_attention_norm"] = slots.pop("ffn_norm")
    if ARCHITECTURES[config["model_type"]] in ("granitemoe", "llama"):
        # transformers rotates row i of a head with row i + half; this file format, with its neighbour.
        half = head_dim(config) // 2
        for letter in "qk":
            matrix = arrays[f"self_attn.{letter}_proj"]
            paired = matrix.reshape(-1, 2, half, matrix.shape[1]).swapaxes(1, 2)
            slots[f"attn_{letter}"] = _Slot([paired], matrix.shape)
    if _splits_kv_b(config):
        del slots["attn_kv_b"]
        heads = arrays["self_attn.kv_b_proj"].reshape(config["num_attention_heads"], -1, config["kv_lora_rank"])
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        slots["attn_k_b"], slots["attn_v_b"] = _Slot.of(keys.swapaxes(1, 2)), _Slot.of(values)
    return slots


def _splits_kv_b(config):
    """Both layouts are in circulation for both families; this way each gets tested."""
    return config["model_type"] in ("deepseek_v3", "kimi_k2", "glm4_moe_lite")


def _add_settings(writer, config):
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"] + config.get("num_nextn_predict_layers", 0))
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(1 if _splits_kv_b(config) else config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if expert_count(config):
        writer.add_expert_count(expert_count(config))
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if "moe_intermediate_size" in config:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    if "head_dim" in config and writer.arch != "deepseek2":
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if (yarn := config.get("rope_scaling") or {}).get("type") == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(yarn["factor"])
        writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
    match writer.arch:
        case "granitemoe":
            writer.add_rope_dimension_count(head_dim(config))
            writer.add_attention_scale(config["attention_multiplier"])
            writer.add_embedding_scale(config["embedding_multiplier"])
            writer.add_residual_scale(config["residual_multiplier"])
            writer.add_logit_scale(config["logits_scaling"])
        case "llama":
            writer.add_rope_dimension_count(head_dim(config))
        case "qwen2moe":
            writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
        case "glm4moe":
            writer.add_rope_dimension_count(int(head_dim(config) * config["partial_rotary_factor"]))
            writer.add_nextn_predict_layers(config["num_nextn_predict_layers"])
            _add_deepseek_experts(writer, config)
        case "deepseek2":
            _add_deepseek_attention(writer, config)
            _add_deepseek_experts(writer, config)


def _add_deepseek_attention(writer, config):
    rope, latent = config["qk_rope_head_dim"], config["kv_lora_rank"]
    key, value = config["qk_nope_head_dim"] + rope, config["v_head_dim"]
    # Real files without a query latent omit this key; llama.cpp knows those by their layer count.
    writer.add_q_lora_rank(config["q_lora_rank"] or 0)
    writer.add_kv_lora_rank(latent)
    if _splits_kv_b(config):
        writer.add_key_length_mla(key)
        writer.add_value_length_mla(value)
        key, value = latent + rope, latent
    writer.add_key_length(key)
    writer.add_value_length(value)

    writer.add_rope_dimension_count(rope)
    if not (yarn := config["rope_scaling"]):
        return
    assert yarn["mscale"] == yarn["mscale_all_dim"], "GGUF has one number for both"
    writer.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])
    if yarn["beta_fast"] != 32:
        writer.add_rope_scaling_yarn_beta_fast(yarn["beta_fast"])


def _add_deepseek_experts(writer, config):
    assert config["topk_method"] != "group_limited_greedy", "llama.cpp ranks groups by their best two experts"
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])
    # Files of V2 predate these keys, whose absence means softmax, no normalising and no groups.
    if config["model_type"] != "deepseek_v2":
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(config["norm_topk_prob"])
        writer.add_expert_group_count(config["n_group"])
        writer.add_expert_group_used_count(config["topk_group"])


def _encode(values, kind):
    """`gguf.quants` decodes the K types but cannot make them. Plain rounding is good enough for tests."""
    if kind.name not in ("Q4_K", "Q6_K"):
        return gguf.quantize(values, kind)
    fields = (_q4_k_fields if kind.name == "Q4_K" else _q6_k_fields)(values.reshape(-1, 256))
    blocks = np.concatenate([field.reshape(len(field), -1).view(np.uint8) for field in fields], axis=1)
    return blocks.reshape(*values.shape[:-1], -1)


def _q4_k_fields(blocks):
    groups = blocks.reshape(-1, 8, 32)
    depth = -groups.min(axis=2).clip(max=0)
    unit, scales = _two_levels((groups.max(axis=2) + depth) / 15, 63, np.uint8)
    depth_unit, depths = _two_levels(depth, 63, np.uint8)
    codes = np.rint((groups + depth[..., None]) / (unit * scales.astype(np.float32))[..., None])
    codes = codes.clip(0, 15).astype(np.uint8)
    return (
        unit,
        depth_unit,
        *(numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, depths)),
        scales[:, 4:] & 15 | depths[:, 4:] << 4,
        codes[:, 0::2] | codes[:, 1::2] << 4,
    )


def _q6_k_fields(blocks):
    groups = blocks.reshape(-1, 16, 16)
    # Real files have scales of either sign.
    signs = np.resize(np.float32([1, -1, -1]), 16)
    unit, scales = _two_levels(np.abs(groups).max(axis=2) / 31.5 * signs, 127, np.int8)
    codes = np.rint(groups / (unit * scales.astype(np.float32))[..., None]).clip(-32, 31) + 32
    codes = codes.astype(np.uint8).reshape(-1, 2, 4, 32)
    high = sum(codes[:, :, quarter] >> 4 << 2 * quarter for quarter in range(4))
    return codes[:, :, :2] & 15 | codes[:, :, 2:] << 4, high, scales, unit


def _two_levels(values, limit, dtype):
    """Each row as one float16 times small integers."""
    unit = (np.abs(values).max(axis=1, keepdims=True) / limit).astype(np.float16)
    return unit, np.rint(values / unit).clip(-limit, limit).astype(dtype)
