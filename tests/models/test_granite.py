"""Real Granite on the CPU, teacher-forced against `transformers` in float32."""

import os

import numpy as np
import pytest
import tokenizers
import torch

from tests.support.granite import TEXT, granite_folder, granite_gguf, reference_logits
from tests.support.pipeline import Pipeline


def compare(path, record_property):
    """Top-1 agreement and mean KL divergence, over 560 tokens of prefill and 40 of decode."""
    tokens = tokenizers.Tokenizer.from_file(str(granite_folder() / "tokenizer.json")).encode(TEXT).ids[:600]
    assert len(tokens) == 600
    with Pipeline(path, numa_nodes=None, expert_threads=len(os.sched_getaffinity(0)), max_batch_size=1) as pipeline:
        (actual,) = pipeline.logits([tokens], prefill=560)
    expected = reference_logits(path, tokens)
    ours, theirs = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (actual, expected))
    agreement = float(np.mean(actual.argmax(-1) == expected.argmax(-1)))
    divergence = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    record_property("agreement", agreement)
    record_property("divergence", divergence)
    return agreement, divergence


def test_bf16_weights(record_property):
    agreement, divergence = compare(granite_folder(), record_property)
    assert agreement >= 0.97
    assert divergence <= 0.003


@pytest.mark.slow
def test_q4_k_m_against_its_own_dequantised_weights(record_property):
    _, divergence = compare(granite_gguf("Q4_K_M"), record_property)
    assert divergence <= 0.03
