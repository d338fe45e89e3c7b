"""The GGUF files that tests write are right only if llama.cpp reads them as `transformers` does."""

import numpy as np
import pytest

from tests.support.llama import llama_logits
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
