"""Real Granite, quantised by llama.cpp, must predict text as well in ktray as it does there."""

import os
from pydoc_data.topics import topics

import numpy as np
import pytest
import tokenizers
import torch

from tests.support.granite import granite_folder, granite_gguf
from tests.support.llama import llama_logits
from tests.support.pipeline import Pipeline

pytestmark = pytest.mark.slow

WINDOWS, LENGTH = 8, 1024


def windows():
    """The starts of the longest chapters of Python's language reference, which comes with the interpreter.

    Each follows the token that separates documents. After some other first tokens, Granite at Q2_K loses the thread
    even in float32, and its perplexity then measures the luck of rounding.
    """
    tokenizer = tokenizers.Tokenizer.from_file(str(granite_folder() / "tokenizer.json"))
    chapters = sorted(topics.values(), key=len, reverse=True)[:WINDOWS]
    tokens = np.array([tokenizer.encode(f"<|end_of_text|>{chapter}").ids[:LENGTH] for chapter in chapters])
    assert tokens.shape == (WINDOWS, LENGTH)
    return tokens


def perplexity(logits_of):
    losses = [
        torch.nn.functional.cross_entropy(torch.from_numpy(logits_of(tokens.tolist())[:-1]), torch.tensor(tokens[1:]))
        for tokens in windows()
    ]
    return float(torch.stack(losses).mean().exp())


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("mix", ["Q4_K_M", "Q2_K", "IQ4_XS"])
def test_perplexity_is_at_most_2_percent_above_llama_cpps(mix, record_property):
    path = granite_gguf(mix)
    with Pipeline(path, numa_nodes=None, expert_threads=len(os.sched_getaffinity(0)), max_batch_size=1) as pipeline:
        ours = perplexity(lambda tokens: pipeline.logits([tokens])[0])
    theirs = perplexity(lambda tokens: llama_logits(path, tokens))
    record_property("ktray", ours)
    record_property("llama.cpp", theirs)
    assert ours <= 1.02 * theirs
