"""The GGUF files that tests write are right only if llama.cpp reads them as `transformers` does."""

import numpy as np
import pytest

from tests.models.edits import Draft
from tests.support.llama import llama_logits
from tests.support.oracle import logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import FAMILIES, MORE_FAMILIES, tiny_model

pytestmark = pytest.mark.slow


# Logits have a deviation of 2.6. llama.cpp may round activations to suit the weights: to 16 bits, or to 8.
@pytest.mark.parametrize(("form", "tolerance"), [("gguf-f32", 2e-4), ("gguf-f16", 0.02), ("gguf-quant", 0.25)])
@pytest.mark.parametrize("family", FAMILIES + MORE_FAMILIES)
def test_llama_cpp_agrees_with_transformers(family, form, tolerance):
    model = tiny_model(family, form)
    tokens = np.random.default_rng(0).integers(model.vocab_size, size=300)  # beyond YaRN's original length
    beta_fast = (model.config["rope_scaling"] or {}).get("beta_fast")

    error = llama_logits(model.path, tokens, beta_fast) - model.logits(tokens)

    assert np.sqrt(np.mean(error**2, axis=1)).max() < tolerance


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"rope.scale_linear": 4.0}),
        ("mistral", {"rope.scaling.factor": 4.0}),
        ("mistral", {"rope.scaling.attn_factor": 1.25}),
        ("qwen3_dense", {"rope.scaling.attn_factor": 0.75}),
    ],
)
def test_keys_that_only_a_gguf_has_are_applied_as_llama_cpp_does(family, settings, tmp_path):
    draft = Draft(family, "gguf-f32")
    for key, value in settings.items():
        draft.set(key, value)
    assert_agrees_with_llama_cpp(draft.write(tmp_path))


def test_a_fused_tensor_is_cut_as_llama_cpp_does(tmp_path):
    draft = Draft("qwen2_dense", "gguf-f32")
    for suffix in ("weight", "bias"):
        draft.fuse_qkv(suffix)
    assert_agrees_with_llama_cpp(draft.write(tmp_path))


def assert_agrees_with_llama_cpp(model):
    tokens = random_tokens(model, 90)
    with Pipeline(model.path) as pipeline:
        error = logit_error(*pipeline.logits([tokens]), llama_logits(model.path, tokens))
    assert error < tolerance("cpu", "gguf-f32")
