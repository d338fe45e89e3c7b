"""The same model as different converters, and their different versions, have written it."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.torch

from ktray.cli.bench.shapes import deepseek_v3
from ktray.errors import ModelError
from ktray.models.model import Model
from tests.models.edits import Draft, edited_folder
from tests.models.test_logits import error_of
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import tolerance
from tests.support.sparse import q4_k_m, write_split
from tests.support.tiny import tiny_model


def assert_matches_transformers(model, form="gguf-quant"):
    assert error_of(model, "cpu") < tolerance("cpu", form)


@pytest.mark.parametrize(
    "family",
    [
        *("granite", "glm_air", "mixtral"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "qwen2_moe", "deepseek_v3", "llama")),
    ],
)
def test_safetensors_in_shards_as_transformers_holds_the_model(family, tmp_path):
    model = tiny_model(family, "safetensors")
    model.reference.config.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.reference.state_dict().items()}
    assert not any(".experts.0." in name for name in tensors)
    files = {name: f"model-0000{1 + index % 3}-of-00003.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file({name: tensors[name] for name in files if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))

    assert_matches_transformers(replace(model, path=tmp_path), "safetensors")


@pytest.mark.parametrize("flat", [False, True])
def test_deepseek_with_all_three_latent_matrices(flat, tmp_path):
    draft = Draft("deepseek_v3")
    for layer in range(4):
        names = [f"blk.{layer}.attn_{part}_b.weight" for part in "kv"]
        keys, values = (gguf.dequantize(*draft.tensors[name]) for name in names)
        draft.add_floats(f"blk.{layer}.attn_kv_b.weight", np.hstack([keys.swapaxes(1, 2), values]).reshape(-1, 512))
        if flat:
            for name, heads in zip(names, (keys, values), strict=True):
                draft.add_floats(name, np.vstack(heads))
    assert_matches_transformers(draft.write(tmp_path))


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize(("family", "fused"), [("glm", ["weight", "bias"]), ("qwen2_moe", ["weight"])])
def test_queries_keys_and_values_in_one_tensor(family, fused, device, tmp_path):
    draft = Draft(family)
    for suffix in fused:
        draft.fuse_qkv(suffix)
    assert error_of(draft.write(tmp_path), device) < tolerance(device, "gguf-quant")


def test_a_fused_tensor_of_the_wrong_size_is_refused(tmp_path):
    draft = Draft("llama")
    draft.fuse_qkv("weight")
    draft.add_floats("blk.1.attn_qkv.weight", np.ones((768, 256)))
    with pytest.raises(ModelError, match=r"attn_qkv\.weight has shape \(768, 256\), but .* imply \(512, 256\)"):
        Model(draft.write(tmp_path).path).layer(1)


def test_a_stored_head_is_used_though_the_config_calls_it_tied(tmp_path):
    assert_matches_transformers(edited_folder(tmp_path, "qwen3_dense", {"tie_word_embeddings": True}), "safetensors")


def test_glm_flash_is_the_same_model_as_published_and_as_transformers_saves_it(tmp_path):
    model = tiny_model("glm_flash", "safetensors")
    saved = json.loads(model.reference.config.to_json_string(use_diff=False))
    assert saved["mlp_layer_types"] == ["dense", "sparse"]
    edited_folder(tmp_path, "glm_flash", saved, without=["first_k_dense_replace", "rope_theta", "scoring_func"])
    assert Model(tmp_path).spec == Model(model.path).spec
    assert_matches_transformers(model, "safetensors")


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    draft = Draft("mixtral")
    for name in [name for name in draft.tensors if "_exps" in name]:
        stacked, kind = draft.tensors.pop(name)
        draft.tensors |= {name.replace("_exps", f".{expert}"): (data, kind) for expert, data in enumerate(stacked)}
    assert_matches_transformers(draft.write(tmp_path))


def test_qwen2_moe_with_its_shared_gate_as_a_vector_and_no_expert_widths(tmp_path):
    draft = Draft("qwen2_moe")
    for name in [name for name in draft.tensors if "ffn_gate_inp_shexp" in name]:
        draft.add_floats(name, draft.tensors[name][0].ravel())
    draft.settings["feed_forward_length"] = draft.settings.pop("expert_shared_feed_forward_length")
    del draft.settings["expert_feed_forward_length"]
    assert_matches_transformers(draft.write(tmp_path))


@pytest.mark.parametrize(("counted", "stored"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_prediction_layer_is_passed_over(counted, stored, tmp_path):
    draft = Draft("glm")
    draft.settings["block_count"] = 3 + counted, gguf.GGUFValueType.UINT32
    draft.tensors = {name: tensor for name, tensor in draft.tensors.items() if stored or "blk.3." not in name}
    assert Model(draft.write(tmp_path).path).spec.layers == 3


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("glm", ["expert_gating_func", "expert_group_count", "expert_group_used_count", "nextn_predict_layers"]),
        ("deepseek_v3", ["expert_gating_func"]),
        ("glm_flash", ["expert_gating_func"]),
        pytest.param("kimi_k2", ["rope.scaling.yarn_beta_fast", "expert_group_count"], marks=pytest.mark.slow),
    ],
)
def test_a_gguf_that_is_older_than_some_keys_describes_the_same_model(family, keys, tmp_path):
    draft = Draft(family)
    for key in keys:
        del draft.settings[key]
    assert Model(draft.write(tmp_path).path).spec == Model(tiny_model(family, "gguf-quant").path).spec


def test_r1_is_routed_by_groups_though_its_gguf_does_not_say_so(tmp_path):
    shape = deepseek_v3(None)
    shape = replace(shape, settings={key: value for key, value in shape.settings.items() if "group" not in key})
    path = write_split(tmp_path / "r1", shape, lambda name: "Q8_0" if "_b." in name else q4_k_m(name), 1, None, False)
    routing = Model(path).spec.routing
    assert (routing.groups, routing.top_groups, routing.group_terms) == (8, 4, 2)


def test_a_llama_3_is_described_from_its_header_alone(tmp_path):
    draft = Draft("llama")
    draft.add_floats("rope_freqs.weight", np.zeros(32))  # as in what stands in for a file on the hub
    assert Model(draft.write(tmp_path).path).spec.layers == Model(tiny_model("llama", "gguf-quant").path).spec.layers


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("rope_freqs.weight", np.ones(16), "but RoPE has 32 pairs"),
        ("rope_freqs.weight", -np.ones(32), "must be positive"),
    ],
)
def test_a_llama_with_a_tensor_that_cannot_be_applied_is_refused(name, values, cause, tmp_path):
    draft = Draft("llama")
    draft.add_floats(name, values)
    with pytest.raises(ModelError, match=cause):
        Model(draft.write(tmp_path).path).layer(0)
