"""--rope-scaling gives the model that an edit of config.json would."""

import json
import math

import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ktray.errors import ModelError
from ktray.models.model import Model
from tests.models.edits import Draft, edited_folder
from tests.support import convert
from tests.support.tiny import tiny_model

QWEN_ADVICE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def qwen_40k(tmp_path):
    return edited_folder(tmp_path, "qwen3", {"max_position_embeddings": 40960}).path


@pytest.mark.parametrize("text", ["yarn:4", "yarn:4:32768", " YaRN:4.0:32k ", json.dumps(QWEN_ADVICE)])
def test_qwen3_is_stretched_as_its_makers_advise(qwen_40k, text):
    edited = tiny_model("qwen3", "safetensors").config | {"max_position_embeddings": 131072}
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](convert.parse_config(edited | {"rope_scaling": QWEN_ADVICE}))

    spec = Model(qwen_40k, text).spec

    assert spec.context_length == 131072
    assert spec.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert spec.attention.rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("family", ["qwen3", "qwen2_moe"])
@pytest.mark.parametrize("stated", [{}, {"type": "yarn", "factor": 4.0, "original_context_length": 32768}])
def test_a_qwen_gguf_that_states_128k_is_stretched_from_32k_and_only_once(family, stated, tmp_path):
    draft = Draft(family)
    draft.settings = {key: value for key, value in draft.settings.items() if not key.startswith("rope.scaling")}
    draft.set("context_length", 131072)
    for key, value in stated.items():
        draft.set(f"rope.scaling.{key}", value)
    model = draft.write(tmp_path)
    edited = model.config | {"max_position_embeddings": 131072, "rope_scaling": QWEN_ADVICE}
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](convert.parse_config(edited))

    spec = Model(model.path, "yarn:4").spec

    assert spec.context_length == 131072
    assert spec.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert spec.attention.rope.magnitude == pytest.approx(magnitude)


def test_repeating_a_models_own_stretch_keeps_its_attention_factor(tmp_path):
    path = edited_folder(tmp_path, "qwen3", {"rope_scaling": QWEN_ADVICE | {"attention_factor": 1.5}}).path
    assert Model(path, "yarn:4").spec == Model(path).spec
    assert Model(path, "yarn:2").spec.attention.rope.magnitude == pytest.approx(1 + 0.1 * math.log(2))


@pytest.mark.parametrize("form", ["safetensors", "gguf-quant"])
def test_yarn_does_not_replace_llama_3s_own_scaling_unless_it_is_spelt_out(form):
    path = tiny_model("llama", form).path
    with pytest.raises(ModelError, match="yarn:4 would replace the Llama 3 scaling"):
        Model(path, "yarn:4")
    assert Model(path, json.dumps(QWEN_ADVICE)).spec.context_length == 131072


def test_a_llama_3_gguf_without_its_scaling_has_its_trained_length(tmp_path):
    draft = Draft("llama")
    draft.set("context_length", 131072)
    assert Model(draft.write(tmp_path).path, "none").spec.context_length == 8192


def test_none_changes_nothing_in_an_unstretched_model(qwen_40k):
    assert Model(qwen_40k, "none").spec == Model(qwen_40k).spec


@pytest.mark.parametrize("form", ["safetensors", "gguf-quant"])
def test_a_stretched_model_is_stretched_anew_from_its_trained_length(form):
    tiny = tiny_model("deepseek_v3", form)
    own, plain = Model(tiny.path).spec, Model(tiny.path, "none").spec

    assert Model(tiny.path, "yarn:32").spec == own
    assert Model(tiny.path, json.dumps(tiny.config["rope_scaling"])).spec.attention.scale == pytest.approx(
        own.attention.scale
    )
    assert Model(tiny.path, "yarn:2").spec.context_length == 512
    assert (plain.context_length, plain.attention.rope.magnitude, plain.attention.scale) == (256, 1, 192**-0.5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("yarn", "cannot be 'yarn'; give yarn:FACTOR"),
        ('{"factor": 4}', "give yarn:FACTOR"),
        ("yarn:0.5", "must be at least 1"),
        ("yarn:" + "9" * 20, "the factor is 1e"),
        ("yarn:4:0", "original_max_position_embeddings is 0"),
        ('{"type": "yarn"}', "factor is missing"),
        ('{"type": "yarn", "facter": 4}', "has no key 'facter'"),
        ('{"type": "dynamic", "factor": 4}', "rope_type is 'dynamic'"),
    ],
)
def test_bad_text_is_refused(qwen_40k, text, cause):
    with pytest.raises(ModelError, match=f"^--rope-scaling.*{cause}"):
        Model(qwen_40k, text)
