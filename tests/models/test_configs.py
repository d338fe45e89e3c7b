"""What config.json may hold beyond the usual."""

import random

import pytest
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ktray.errors import ModelError
from ktray.models.model import Model
from tests.models.edits import edited_folder
from tests.support import convert
from tests.support.tiny import tiny_model


@pytest.fixture
def edited(tmp_path):
    return lambda family, changes: Model(edited_folder(tmp_path, family, changes).path)


def test_yarn_added_by_hand_raises_the_limit_and_keeps_the_base(edited):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    by_hand = {"max_position_embeddings": 40960, "rope_scaling": yarn}
    saved = {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0}}
    spec = edited("qwen3", by_hand).spec
    assert spec.context_length == 131072
    assert edited("qwen3", by_hand | saved).spec == spec


def test_linear_scaling_matches_transformers(edited):
    linear = {"rope_scaling": {"type": "linear", "factor": 4.0}}
    expected, _ = ROPE_INIT_FUNCTIONS["linear"](
        convert.parse_config(tiny_model("llama", "safetensors").config | linear)
    )
    assert edited("llama", linear).spec.attention.rope.frequencies == pytest.approx(expected.tolist(), rel=1e-5)


def test_a_sliding_window_ends_the_context_only_where_it_is_used(edited):
    assert edited("llama", {"model_type": "mistral", "sliding_window": 100}).spec.context_length == 100
    assert edited("glm_air", {"sliding_window": 100}).spec.context_length == 100
    assert edited("qwen2_dense", {"sliding_window": 100}).spec.context_length == 8192


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"num_hidden_layers": 10**9},
            "num_hidden_layers is 1000000000; ktray needs a positive whole number up to 1024",
        ),
        ({"num_experts": 10**8}, "num_experts is 100000000"),
        ({"head_dim": 10**8}, "head_dim is 100000000"),
        ({"max_position_embeddings": 10**12}, "max_position_embeddings is 1000000000000"),
        ({"head_dim": 100}, "heads have size 100; ktray needs a multiple of 16"),
        ({"use_sliding_window": True}, "use_sliding_window is True"),
    ],
)
def test_what_is_absurd_or_unsupported_is_refused_on_opening(edited, change, cause):
    with pytest.raises(ModelError, match=cause):
        edited("qwen3", change)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm_air", "llama", "qwen2_dense"])
def test_any_value_of_any_setting_is_a_model_error_or_harmless(edited, family):
    config, rng = tiny_model(family, "safetensors").config, random.Random(0)
    values = [None, 0, -1, 1, 3, 0.5, 1e-320, 1e300, 2**27, 10**400, float("nan"), True, "8", [], [1], {}]
    refused = 0
    for _ in range(300):
        rope = dict(config["rope_scaling"] or {})
        changes = {"rope_scaling": rope}
        target, keys = (rope, rope) if rope and rng.random() < 0.3 else (changes, config)
        target[rng.choice(list(keys))] = rng.choice(values)
        try:
            model = edited(family, changes)
            model.layer(model.spec.layers - 1)
        except ModelError:
            refused += 1
    assert refused > 100
