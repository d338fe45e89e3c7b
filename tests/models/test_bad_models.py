"""A model that cannot run is refused from its headers, by a message that names the cause."""

import json
import random
import shutil

import pytest

from ktray.errors import ModelError
from ktray.models.model import Model
from ktray.planner.weights import WeightSizes
from ktray.weights.locate import locate_model
from tests.support.tiny import tiny_model


def inspect(path):
    return WeightSizes.of(Model(locate_model(str(path))))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("qwen3", "safetensors").path, tmp_path / "model")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma"}, "has model_type 'gemma'; ktray runs deepseek_v2"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_experts": "8"}, "num_experts is '8'; ktray needs a positive whole number"),
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3.input_layernorm.weight"),
        ({"moe_intermediate_size": 512}, r"has shape \(256, 768\), but the model's settings imply \(256, 512\)"),
        ({"num_experts_per_tok": 9}, "cannot choose 9 of 8 experts"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ({"attention_bias": True}, "attention_bias is True"),
    ],
)
def test_a_config_that_cannot_be_followed(folder, change, cause):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=cause):
        inspect(folder)


def test_a_damaged_gguf_header_is_a_model_error_or_harmless(tmp_path):
    path = shutil.copy(tiny_model("deepseek_v3", "gguf-quant").path, tmp_path)
    rng, refused = random.Random(0), 0
    with open(path, "r+b", buffering=0) as file:
        header = file.read(5000)
        for _ in range(600):
            file.seek(rng.randrange(len(header)))
            file.write(bytes([rng.randrange(256)]))
            try:
                inspect(path)
            except ModelError:
                refused += 1
            file.seek(0)
            file.write(header)
    assert refused > 300
