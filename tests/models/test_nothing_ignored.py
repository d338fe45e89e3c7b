"""Every tensor, and every setting that changes the result, is applied, known to be harmless, or refused by name."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ktray.errors import ModelError
from ktray.kvcache.disk.identity import identity_text
from ktray.models.model import Model
from tests.models.edits import Draft, edited_folder
from tests.support import convert
from tests.support.tiny import tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
YARN_GAIN = 1 + 0.1 * math.log(4)


def gguf_spec(folder, family, settings=None, tensor=None):
    draft = Draft(family)
    for key, value in (settings or {}).items():
        draft.set(key, value)
    if tensor:
        draft.add_floats(tensor, np.ones(32))
    return Model(draft.write(folder).path).spec


def folder_spec(folder, family, changes=None, tensor=None):
    return Model(edited_folder(folder, family, changes, extra_tensors=tensor and {tensor: torch.ones(32)}).path).spec


def own_spec(family, form):
    return Model(tiny_model(family, form).path).spec


def identity(spec):
    return identity_text(spec, spec.attention, "cpu", [b"the same weights"])


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "blk.0.attn_q.scale"),
        ("llama", "blk.0.attn_q.bias"),
        ("llama", "blk.2.attn_q_norm.weight"),
        ("llama", "blk.3.attn_norm.weight"),
        ("llama", "rope_factors_long.weight"),
        ("qwen2_dense", "output.bias"),
        ("mixtral", "blk.1.ffn_down_exps.scale"),
        ("mixtral", "blk.1.exp_probs_b.bias"),
        ("glm", "blk.1.attn_sinks.weight"),
        ("deepseek_v2", "blk.0.indexer.proj.weight"),
    ],
)
def test_a_gguf_tensor_that_would_be_left_out_is_refused(family, name, tmp_path):
    with pytest.raises(ModelError, match=f"has a tensor {re.escape(name)}, which ktray cannot apply"):
        gguf_spec(tmp_path, family, tensor=name)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "score.weight",
        "model.layers.0.self_attn.o_proj.bias",
        "model.layers.0.self_attn.q_proj.weight_scale",  # beside a weight that is not FP8
        "model.layers.1.block_sparse_moe.experts.3.w1.bias",
        "model.layers.3.input_layernorm.weight",
    ],
)
def test_a_safetensors_tensor_that_would_be_left_out_is_refused(name, tmp_path):
    with pytest.raises(ModelError, match=f"has a tensor {re.escape(name)}, which ktray cannot apply"):
        folder_spec(tmp_path, "mixtral", tensor=name)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "model.layers.0.self_attn.q_proj.input_scale"),
        ("llama", "model.layers.0.self_attn.k_scale"),
        ("llama", "model.layers.3.eh_proj.weight"),
        ("llama", "mtp.fc.weight"),
        ("glm", "model.layers.3.shared_head.norm.weight"),
    ],
)
def test_a_harmless_tensor_is_passed_over(family, name, tmp_path):
    assert folder_spec(tmp_path, family, tensor=name) == own_spec(family, "safetensors")


def test_a_missing_tensor_is_reported_before_the_one_in_its_place(tmp_path):
    draft = Draft("llama")
    draft.tensors["blk.0.attention_output.weight"] = draft.tensors.pop("blk.0.attn_output.weight")
    with pytest.raises(ModelError, match=r"has no tensor blk\.0\.attn_output\.weight"):
        Model(draft.write(tmp_path).path)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("deepseek_v2", "attention.temperature_scale", 0.125),
        ("llama", "attention.causal", False),
        ("llama", "attn_logit_softcapping", 50.0),
        ("llama", "attention.clamp_kqv", 8.0),
        ("llama", "attention.scale", 0.5),
        ("llama", "attention.rope_pattern", [True, False, True]),
        ("llama", "hidden_activation", "gelu"),
        ("llama", "rope.scaling.yarn_ext_factor", 0.0),
        ("llama", "a_key_of_the_future", 3),
        ("mixtral", "expert_group_count", 2),
        ("mixtral", "expert_gating_func", 2),
        ("mixtral", "swiglu_clamp_exp", [7.0] * 3),
    ],
)
def test_a_gguf_key_that_would_be_left_out_is_refused(family, key, value, tmp_path):
    with pytest.raises(ModelError, match=rf"sets \w+\.{re.escape(f'{key} to {value!r}')}, which ktray cannot apply"):
        gguf_spec(tmp_path, family, {key: value})


def test_a_gguf_with_rotated_weights_is_refused(tmp_path):
    draft = Draft("qwen3_dense")
    draft.other_settings["prism.hadamard.version"] = 1
    with pytest.raises(ModelError, match=r"sets prism\.hadamard\.version to 1"):
        Model(draft.write(tmp_path).path)


def test_gguf_keys_without_an_effect_change_nothing(tmp_path):
    draft = Draft("mixtral")
    harmless = {
        "attention.causal": True,
        "attention.sliding_window": 0,
        "attn_logit_softcapping": 0.0,
        "expert_group_count": 1,
        "expert_shared_feed_forward_length": 0,
        "pooling_type": 1,
        "rope.dimension_sections": [16, 8, 8, 0],
        "rope.scaling.factor": 0.0,
        "rope.scaling.finetuned": True,
        "tensor_data_layout": "Meta AI original pth",
    }
    for key, value in harmless.items():
        draft.set(key, value)
    draft.other_settings = {"quantize.imatrix.chunks_count": 100, "a_publisher.quantized_on": "a day"}
    assert Model(draft.write(tmp_path).path).spec == own_spec("mixtral", "gguf-quant")


@pytest.mark.parametrize("family", ["llama", "qwen3_dense", "deepseek_v2"])
def test_a_ggufs_sliding_window_ends_the_context(family, tmp_path):
    spec = gguf_spec(tmp_path, family, {"attention.sliding_window": 100})
    assert spec == replace(own_spec(family, "gguf-quant"), context_length=100)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("llama", {"final_logit_softcapping": 30.0}, "sets final_logit_softcapping to 30.0"),
        ("llama", {"is_causal": False}, "sets is_causal to False"),
        ("llama", {"layer_types": ["full_attention", "linear_attention"]}, "sets layer_types to 'linear_attention'"),
        ("llama", {"rope_scaling": "yarn"}, "sets rope_scaling to 'yarn'"),
        ("llama", {"rope_scaling": YARN | {"llama_4_scaling_beta": 0.1}}, "sets rope_scaling.llama_4_scaling_beta"),
        ("llama", {"rope_parameters": {"full_attention": YARN}}, "sets rope_parameters.full_attention"),
        ("deepseek_v3", {"llama_4_scaling": {"beta": 0.1}}, "sets llama_4_scaling"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'; ktray needs 'sigmoid'"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ("glm_flash", {"mlp_layer_types": ["sparse", "dense"]}, "mlp_layer_types is"),
        ("glm_flash", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_a_config_key_that_would_be_left_out_is_refused(family, changes, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        folder_spec(tmp_path, family, changes)


def test_config_keys_without_an_effect_change_nothing(tmp_path):
    harmless = {"is_causal": True, "rope_interleaved": False, "clip_qkv": None, "pretraining_tp": 2, "unsloth_fixed": 1}
    harmless["layer_types"] = ["full_attention"] * 3
    assert folder_spec(tmp_path, "llama", harmless) == own_spec("llama", "safetensors")


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", ["rope_theta", "rms_norm_eps"]),
        ("mistral", ["sliding_window"]),
        ("glm", ["rms_norm_eps", "routed_scaling_factor", "norm_topk_prob", "partial_rotary_factor"]),
        ("glm_flash", ["rms_norm_eps", "routed_scaling_factor", "first_k_dense_replace"]),
        ("deepseek_v3", ["n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob"]),
    ],
)
def test_a_key_that_is_left_out_has_transformers_default(family, keys, tmp_path):
    model = edited_folder(tmp_path, family, without=keys)
    spec, filled_in = Model(tmp_path).spec, convert.parse_config(model.config).to_dict()
    (tmp_path / "filled").mkdir()
    assert spec == Model(edited_folder(tmp_path / "filled", family, filled_in, without=["rope_theta"]).path).spec


@pytest.mark.parametrize(
    ("in_config", "in_gguf"),
    [
        ({"truncate": False}, {"yarn_truncate": False}),
        ({"attention_factor": 1.25}, {"yarn_attn_factor": 1.25}),
        ({"mscale": 1.0, "mscale_all_dim": 0.5}, None),
    ],
)
def test_yarns_settings_are_applied_as_transformers_does_and_disown_cached_kv(in_config, in_gguf, tmp_path):
    changes = {"rope_scaling": YARN | in_config}
    parsed = convert.parse_config(tiny_model("qwen3_dense", "safetensors").config | changes)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](parsed)
    specs = {"safetensors": folder_spec(tmp_path, "qwen3_dense", changes)}
    if in_gguf:
        specs["gguf-quant"] = gguf_spec(tmp_path, "qwen3_dense", {f"rope.scaling.{k}": v for k, v in in_gguf.items()})
    for form, spec in specs.items():
        assert spec.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
        assert spec.attention.rope.magnitude == pytest.approx(magnitude)
        assert identity(spec) != identity(own_spec("qwen3_dense", form))


def test_attn_factor_cancels_yarns_gain_as_in_deepseeks_distilled_qwen3(tmp_path):
    in_config = folder_spec(tmp_path, "qwen3_dense", {"rope_scaling": YARN | {"attn_factor": 1 / YARN_GAIN}})
    in_gguf = gguf_spec(tmp_path, "qwen3_dense", {"rope.scaling.yarn_attn_factor": 1 / YARN_GAIN})
    assert (in_config.attention.rope.magnitude, in_gguf.attention.rope.magnitude) == pytest.approx((1, 1))


@pytest.mark.parametrize("key", ["rope.scale_linear", "rope.scaling.factor"])
def test_a_ggufs_factor_without_a_type_is_linear_scaling(key, tmp_path):
    plain = np.array(own_spec("mistral", "gguf-quant").attention.rope.frequencies)
    assert gguf_spec(tmp_path, "mistral", {key: 4.0}).attention.rope.frequencies == pytest.approx(plain / 4)


def test_a_ggufs_attn_factor_scales_plain_rope_too(tmp_path):
    assert gguf_spec(tmp_path, "mistral", {"rope.scaling.attn_factor": 1.25}).attention.rope.magnitude == 1.25
