"""Tiny random models of every family, with `transformers` as their oracle.

The weights are scaled so that every feature of a family moves the logits. They have no tokenizer and no end
token. One thing is not random: see `_Routing`.
"""

import atexit
import functools
import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from tests.support import convert

FAMILIES = ("granite", "qwen3", "deepseek_v2", "deepseek_v3")
# These add little to the blocks that those use, so fewer tests run on them.
MORE_FAMILIES = (
    *("kimi_k2", "glm", "glm_air", "glm_flash", "qwen2_moe", "mixtral"),
    *("llama", "mistral", "qwen2_dense", "qwen3_dense"),
)
FORMS = ("safetensors", "gguf-f32", "gguf-f16", "gguf-quant")

_HIDDEN = 256
_COMMON = {
    "hidden_size": _HIDDEN,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "torch_dtype": "bfloat16",
}
_YARN = {
    "type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 256,
    "beta_fast": 32,
    "beta_slow": 1,
}
_DEEPSEEK = _COMMON | {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_theta": 10000.0,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
}
_SMALL = _COMMON | {
    "vocab_size": 487,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 512,
    "rope_theta": 20000.0,
    "rope_scaling": None,
}
_QWEN = _SMALL | {"use_sliding_window": False, "sliding_window": 32, "max_window_layers": 1}
_SIGMOID = {
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
}
_GLM = {
    **_SMALL,
    **_SIGMOID,
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "head_dim": 128,
    "partial_rotary_factor": 0.5,
    "attention_bias": True,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_nextn_predict_layers": 1,
}
_CONFIGS = {
    "granite": {
        **_COMMON,
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "vocab_size": 499,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rope_theta": 15000.0,
        "rope_scaling": None,
        "intermediate_size": 512,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "attention_multiplier": 0.03125,
        "embedding_multiplier": 6.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 3.0,
        "tie_word_embeddings": True,
    },
    "qwen3": {
        **_COMMON,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 503,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "rope_theta": 50000.0,
        "rope_scaling": None,
        "intermediate_size": 512,
        "moe_intermediate_size": 768,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
    },
    "deepseek_v2": {
        **_DEEPSEEK,
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "vocab_size": 509,
        "q_lora_rank": None,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
        "moe_intermediate_size": 256,
        "n_shared_experts": 2,
        "num_experts_per_tok": 3,
        "scoring_func": "softmax",
        "topk_method": "group_limited_greedy",
        "norm_topk_prob": False,
        "routed_scaling_factor": 2.0,
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 491,
        "q_lora_rank": 256,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "moe_intermediate_size": 512,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    },
    "kimi_k2": {
        **_DEEPSEEK,
        **_SIGMOID,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "kimi_k2",
        "vocab_size": 257,
        "num_hidden_layers": 2,
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "qk_nope_head_dim": 64,
        "v_head_dim": 64,
        "q_lora_rank": 64,
        "rope_theta": 50000.0,
        "rope_scaling": _YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        "n_routed_experts": 384,
        "moe_intermediate_size": 32,
        "num_experts_per_tok": 8,
        "routed_scaling_factor": 2.827,
    },
    "glm": _GLM | {"use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm_air": _GLM | {"use_qk_norm": False, "routed_scaling_factor": 1.0, "intermediate_size": 352},
    # GLM-4.7-Flash, with its real heads and ranks.
    "glm_flash": {
        **_DEEPSEEK,
        **_SIGMOID,
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "vocab_size": 479,
        "num_hidden_layers": 2,
        "num_attention_heads": 20,
        "num_key_value_heads": 20,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "q_lora_rank": 768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "rope_scaling": None,
        "partial_rotary_factor": 1.0,
        "n_routed_experts": 8,
        "moe_intermediate_size": 256,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8,
    },
    "qwen2_moe": {
        **_QWEN,
        "architectures": ["Qwen2MoeForCausalLM"],
        "model_type": "qwen2_moe",
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 512,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "norm_topk_prob": False,
    },
    "mixtral": {
        **_SMALL,
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "sliding_window": None,
        "intermediate_size": 256,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "llama": {
        **_SMALL,
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "mistral": {
        **_SMALL,
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "head_dim": 128,
        "sliding_window": 4096,
    },
    "qwen2_dense": _QWEN | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"},
    "qwen3_dense": {
        **_QWEN,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 128,
        "max_position_embeddings": 1024,
        "rope_scaling": _YARN | {"factor": 4.0},
    },
}
# GGUF can express neither V2's way of ranking groups nor two different mscales, so there it is V2-Lite.
_V2_LITE = {
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_SAVED_BY_TRANSFORMERS_5 = ("granite", "deepseek_v3")
_SHARDED = ("qwen3", "glm")


@dataclass(frozen=True, eq=False)
class TinyModel:
    path: Path  # a folder or a .gguf file
    config: dict  # in the keys of a published config.json
    reference: torch.nn.Module  # float32, holding exactly the stored weights

    @property
    def vocab_size(self):
        return self.config["vocab_size"]

    def logits(self, tokens):
        """[tokens, vocabulary]"""
        return convert.transformers_logits(self.reference, tokens)

    def router_margins(self, tokens):
        """Per token, how near its closest routing decision came to a tie, in deviations of the scores."""
        margins = []

        def record(router, inputs):
            logits = inputs[0].reshape(-1, _HIDDEN) @ next(router.parameters()).T
            bias = np.asarray(getattr(router, "e_score_correction_bias", 0.0))
            margins.append(_margins(self.config, logits.numpy(), bias))

        hooks = [
            module.register_forward_pre_hook(record)
            for name, module in self.reference.named_modules()
            if name.endswith(("mlp.gate", "block_sparse_moe.router"))
        ]
        try:
            self.logits(tokens)
        finally:
            for hook in hooks:
                hook.remove()
        return np.min(margins, axis=0)


@functools.cache
def tiny_model(family, form):
    config = _CONFIGS[family] | (_V2_LITE if family == "deepseek_v2" and form != "safetensors" else {})
    tensors = _random_checkpoint(config, np.random.default_rng(zlib.crc32(family.encode())))
    if form == "safetensors":
        path = _scratch() / f"tiny-{family}"
        tensors = _write_folder(path, family, config, tensors)
    else:
        path = _scratch() / f"tiny-{family}-{form.removeprefix('gguf-')}.gguf"
        matrix_type = {"gguf-f32": lambda *_: "F32", "gguf-f16": lambda *_: "F16", "gguf-quant": _mixed_type}
        convert.write_gguf(path, config, tensors, matrix_type[form])
        convert.load_gguf_into(path, config, tensors)
    return TinyModel(path, config, convert.transformers_model(config, tensors))


@functools.cache
def decisive_model():
    """Each token has one successor by a wide margin, so rounding, which on a GPU varies, cannot change an answer."""
    config, path = _CONFIGS["qwen3"], _scratch() / "tiny-decisive"
    tensors = _random_checkpoint(config, np.random.default_rng(0))
    tensors["lm_head.weight"] = np.roll(tensors["model.embed_tokens.weight"], 1, axis=0)
    tensors = _write_folder(path, "qwen3", config, tensors)
    return TinyModel(path, config, convert.transformers_model(config, tensors))


@functools.cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="ktray-tiny-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _mixed_type(name, columns):
    """Like Q4_K_M, with Q8_0 in the last layers too, so that every family has all three types."""
    if columns % 256 or name.startswith(("blk.2.ffn_down", "blk.2.attn_output")):
        return "Q8_0"
    favoured = name.startswith(("output.", "blk.0.attn_v", "blk.1.attn_v", "blk.1.ffn_down"))
    return "Q6_K" if favoured else "Q4_K"


def _write_folder(folder, family, config, tensors):
    """Returns the weights as stored. As in DeepSeek's own files, only the correction bias is float32."""
    folder.mkdir()
    if family in _SAVED_BY_TRANSFORMERS_5:
        convert.parse_config(config).save_pretrained(folder)
    else:
        (folder / "config.json").write_text(json.dumps(config, indent=2))
    stored = {
        name: torch.from_numpy(values).to(torch.float32 if name.endswith("_bias") else torch.bfloat16)
        for name, values in tensors.items()
    }
    files = dict.fromkeys(stored, "model.safetensors")
    if family in _SHARDED:
        # Cut by count, so that a layer's experts straddle two files.
        files = {name: f"model-0000{1 + 4 * i // len(stored)}-of-00004.safetensors" for i, name in enumerate(stored)}
        index = {"metadata": {"total_size": sum(t.nbytes for t in stored.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in stored.items() if files[name] == file}
        safetensors.torch.save_file(shard, folder / file, {"format": "pt"})
    return {name: tensor.float().numpy() for name, tensor in stored.items()}


def _margins(config, logits, bias):
    """`logits` is [..., experts]. Softmax keeps the order, so its scores are taken to be the logits."""
    sigmoid = config.get("scoring_func") == "sigmoid"
    scores = 1 / (1 + np.exp(-logits)) + bias if sigmoid else logits
    spread, gaps = scores.std(axis=-1), []
    if config.get("n_group", 1) > 1:
        groups = scores.reshape(*scores.shape[:-1], config["n_group"], -1)
        merit = np.sort(groups)[..., -2 if sigmoid else -1 :].sum(axis=-1)
        last, gap = _cut(merit, config["topk_group"])
        gaps.append(gap)
        scores = np.where((merit >= last[..., None])[..., None], groups, -np.inf).reshape(scores.shape)
    gaps.append(_cut(scores, config["num_experts_per_tok"])[1])
    return np.min(gaps, axis=0) / spread


def _cut(scores, count):
    """The last of the best `count` scores, and its lead over the next."""
    ordered = np.sort(scores)
    return ordered[..., -count], ordered[..., -count] - ordered[..., -count - 1]


class _Routing:
    """Makes near-ties rare, since one flipped choice spoils a comparison from that token on.

    Each router reads a random subspace of the residual that only the embedding writes to. There every token
    carries scores that were picked for their wide margin.
    """

    _LOUDNESS = 1.7  # of those scores against the rest of the embedding, and so against quantisation noise

    def __init__(self, config, rng):
        experts = convert.expert_count(config)
        layers = range(_dense_layers(config), config["num_hidden_layers"])
        size = min(experts, 48)
        basis = np.linalg.qr(rng.standard_normal((_HIDDEN, len(layers) * size)))[0].T
        self._elsewhere = (np.eye(_HIDDEN) - basis.T @ basis).astype(np.float32)
        self._subspaces = dict(zip(layers, basis.reshape(len(layers), size, _HIDDEN), strict=True))
        # Where there is no room for a direction each, experts get mixtures of a few.
        mix = np.eye(experts) if size == experts else np.linalg.qr(rng.standard_normal((experts, size)))[0]
        self._mix = np.float32(mix / np.linalg.norm(mix, axis=1, keepdims=True))
        self.biases = {layer: rng.normal(0, 0.1, experts) for layer in layers}

        embedding = rng.standard_normal((config["vocab_size"], _HIDDEN)) @ self._elsewhere
        for layer in layers:
            drawn = rng.standard_normal((len(embedding), 64, size), np.float32)
            if size < experts:
                drawn = self._push_apart(drawn[:, :4], self.biases[layer], config["num_experts_per_tok"])
            # The context changes the residual's length, and with it the scale of the logits.
            margins = np.minimum(*(_margins(config, drawn @ self._mix.T * s, self.biases[layer]) for s in (0.8, 1.25)))
            scores = drawn[np.arange(len(drawn)), margins.argmax(axis=1)]
            embedding += self._LOUDNESS * scores @ self._subspaces[layer]
        self._gain = embedding.std() / self._LOUDNESS
        self.embedding = embedding / embedding.std()

    def _push_apart(self, drawn, bias, top_k):
        """Among hundreds of experts no draw has a wide margin, so the two on either side of the cut are parted."""
        for _ in range(40):
            order = np.argsort(-1 / (1 + np.exp(-drawn @ self._mix.T)) - np.float32(bias))
            drawn = drawn + 0.15 * (self._mix[order[..., top_k - 1]] - self._mix[order[..., top_k]])
        return drawn

    def router(self, layer, norm):
        residual = np.sqrt(1.3 + 0.8 * layer)  # about its root mean square there
        return self._mix @ self._subspaces[layer] * self._gain * residual / norm

    def avoiding(self, matrix):
        return self._elsewhere @ matrix


def _dense_layers(config):
    return config.get("first_k_dense_replace", 0) if convert.expert_count(config) else config["num_hidden_layers"]


def _random_checkpoint(config, rng):
    routing = _Routing(config, rng)
    embedding_scale = config.get("embedding_multiplier", 1)
    logit_gain = 2.5 * config.get("logits_scaling", 1)
    tensors = {"model.embed_tokens.weight": routing.embedding / embedding_scale}
    if config["tie_word_embeddings"]:
        # Without mixed signs, the likeliest next token would always be the present one.
        signs = rng.permutation(np.resize([1, -1], _HIDDEN))
        tensors["model.norm.weight"] = _norm(rng, _HIDDEN, logit_gain * embedding_scale / _HIDDEN**0.5) * signs
    else:
        tensors["model.norm.weight"] = _norm(rng, _HIDDEN)
        tensors["lm_head.weight"] = _matrix(rng, config["vocab_size"], _HIDDEN, logit_gain)

    def output(columns, gain):
        return routing.avoiding(_matrix(rng, _HIDDEN, columns, gain / config.get("residual_multiplier", 1)))

    for layer in range(config["num_hidden_layers"]):
        attention = (_latent_attention if "kv_lora_rank" in config else _grouped_attention)(config, rng, output)
        arrays = {"input_layernorm": _norm(rng, _HIDDEN)}
        arrays |= {f"self_attn.{name}": values for name, values in attention.items()}
        arrays["post_attention_layernorm"] = norm = _norm(rng, _HIDDEN)
        if layer < _dense_layers(config):
            arrays |= _mlp("mlp", config["intermediate_size"], 1.0, rng, output)
        else:
            arrays |= _moe(config, routing.router(layer, norm), rng, output)
            if config.get("topk_method") == "noaux_tc":
                tensors[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = routing.biases[layer]
        for name, values in arrays.items():
            tensors[f"model.layers.{layer}.{name}" + ("" if name.endswith(".bias") else ".weight")] = values
    return {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}


def _grouped_attention(config, rng, output):
    """Scores get a deviation of about 2: sharp enough for RoPE to matter, and no more."""
    width = convert.head_dim(config)
    queries, keys = (width * config[key] for key in ("num_attention_heads", "num_key_value_heads"))
    gain = (1.7 * width**-0.5 / config.get("attention_multiplier", width**-0.5)) ** 0.5
    arrays = {}
    if config["model_type"].startswith("qwen3") or config.get("use_qk_norm"):
        arrays, gain = {"q_norm": _norm(rng, width, gain), "k_norm": _norm(rng, width, gain)}, 0.6
    if config["model_type"].startswith("qwen2") or config["attention_bias"]:
        sizes = {"q": queries, "k": keys, "v": keys}
        arrays |= {f"{letter}_proj.bias": rng.normal(0, 0.3, size) for letter, size in sizes.items()}
    return arrays | {
        "q_proj": _matrix(rng, queries, _HIDDEN, gain),
        "k_proj": _matrix(rng, keys, _HIDDEN, gain),
        "v_proj": _matrix(rng, keys, _HIDDEN),
        "o_proj": output(queries, 1.0),
    }


def _latent_attention(config, rng, output):
    """YaRN's factor on the softmax scale makes the scores about as sharp as the other kind's."""
    heads, latent, rank = config["num_attention_heads"], config["kv_lora_rank"], config["q_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
    if rank:
        arrays = {
            "q_a_proj": _matrix(rng, rank, _HIDDEN, 0.6),
            "q_a_layernorm": _norm(rng, rank),
            "q_b_proj": _matrix(rng, heads * (nope + rope), rank),
        }
    else:
        arrays = {"q_proj": _matrix(rng, heads * (nope + rope), _HIDDEN)}
    return arrays | {
        "kv_a_proj_with_mqa": _matrix(rng, latent + rope, _HIDDEN, 1.4),
        "kv_a_layernorm": _norm(rng, latent),
        "kv_b_proj": _matrix(rng, heads * (nope + value), latent, 0.8),
        "o_proj": output(heads * value, 1.2),
    }


def _moe(config, router, rng, output):
    width = config.get("moe_intermediate_size", config["intermediate_size"])
    gain = 1.3 * config["num_experts_per_tok"] ** 0.5 / config.get("routed_scaling_factor", 1)
    if not config.get("norm_topk_prob", True):
        gain *= 1.5
    experts = range(convert.expert_count(config))
    if config["model_type"] == "granitemoe":
        return {
            "block_sparse_moe.router.layer": router,
            "block_sparse_moe.input_linear": np.stack([_matrix(rng, 2 * width, _HIDDEN) for _ in experts]),
            "block_sparse_moe.output_linear": np.stack([output(width, gain) for _ in experts]),
        }
    if config["model_type"] == "mixtral":
        return {"block_sparse_moe.gate": router} | {
            f"block_sparse_moe.experts.{expert}.{convert.MIXTRAL_PARTS[name[1:].removesuffix('_proj')]}": values
            for expert in experts
            for name, values in _mlp("", width, gain, rng, output).items()
        }
    arrays = {"mlp.gate": router}
    for expert in experts:
        arrays |= _mlp(f"mlp.experts.{expert}", width, gain, rng, output)
    if shared := config.get("n_shared_experts"):
        arrays |= _mlp("mlp.shared_experts", shared * width, 0.6, rng, output)
    if shared := config.get("shared_expert_intermediate_size"):
        arrays |= _mlp("mlp.shared_expert", shared, 1.0, rng, output)
        arrays["mlp.shared_expert_gate"] = _matrix(rng, 1, _HIDDEN, 1.5)
    return arrays


def _mlp(prefix, width, gain, rng, output):
    return {
        f"{prefix}.gate_proj": _matrix(rng, width, _HIDDEN),
        f"{prefix}.up_proj": _matrix(rng, width, _HIDDEN),
        f"{prefix}.down_proj": output(width, gain),
    }


def _matrix(rng, rows, columns, gain=1.0):
    """Multiplies the root mean square of its input by `gain`."""
    return rng.standard_normal((rows, columns), np.float32) * np.float32(gain / columns**0.5)


def _norm(rng, size, gain=1.0):
    return rng.uniform(0.5, 1.5, size) * gain
