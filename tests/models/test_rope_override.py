"""--rope-scaling gives the model that an edit of config.json would."""

import json

import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ktray.errors import ModelError
from ktray.models.model import Model
from tests.support import convert
from tests.support.tiny import tiny_model

QWEN_ADVICE = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.fixture
def qwen_40k(tmp_path):
    tiny = tiny_model("qwen3", "safetensors")
    for file in tiny.path.glob("model*"):
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "config.json").write_text(json.dumps(tiny.config | {"max_position_embeddings": 40960}))
    return tmp_path


@pytest.mark.parametrize("text", ["yarn:4", "yarn:4:32768", " YaRN:4.0:32k ", json.dumps(QWEN_ADVICE)])
def test_qwen3_is_stretched_as_its_makers_advise(qwen_40k, text):
    edited = tiny_model("qwen3", "safetensors").config | {"max_position_embeddings": 131072}
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](convert.parse_config(edited | {"rope_scaling": QWEN_ADVICE}))

    spec = Model(qwen_40k, text).spec

    assert spec.context_length == 131072
    assert spec.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-5)
    assert spec.attention.rope.magnitude == pytest.approx(magnitude)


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
