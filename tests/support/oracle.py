"""Compares ktray's results with `transformers`, `gguf.quants` and torch."""

import contextlib
import functools
from unittest import mock

import gguf
import numpy as np
import torch

from ktray.messages.generation import Request
from ktray.weights.quant import FP8

# Bounds on `logit_error`. With float weights the CPU rounds only its float16 cache; the GPU also gives its
# tensor cores bf16 operands. With quantised weights the CPU rounds activations to int8.
_CPU_FLOAT, _GPU, _CPU_QUANTISED = 0.004, 0.04, 0.08
# An FP8 cache outweighs what any device does to float weights: `transformers` with that rounding reaches 0.08.
FP8_KV_TOLERANCE = 0.12


def reference_floats(quant, blocks):
    if quant == FP8:
        codes = torch.from_numpy(blocks[:, :128]).view(torch.float8_e4m3fn)
        return codes.float().numpy() * blocks[:, 128:].view(np.float32)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType(quant.id))


def fp8_run(x):
    """The codes and the float32 scale that the KV cache keeps for each run along the last dimension."""
    scale = torch.exp2((x.double().abs().amax(-1, keepdim=True).log2().floor() - 7).clamp(-24, 8))
    return (x / scale).to(torch.float8_e4m3fn), scale.float()


def through_fp8(x):
    codes, scale = fp8_run(x)
    return codes.to(x.dtype) * scale


@contextlib.contextmanager
def fp8_kv(reference):
    """Has a `transformers` model round its latents, or else its keys and values, as the FP8 cache does."""
    attend = torch.nn.functional.scaled_dot_product_attention

    def rounded(query, key, value, *arguments, **options):
        return attend(query, through_fp8(key), through_fp8(value), *arguments, **options)

    norms = [module for name, module in reference.named_modules() if name.endswith("kv_a_layernorm")]
    with contextlib.ExitStack() as changes:
        for norm in norms:
            changes.enter_context(norm.register_forward_hook(lambda _norm, _inputs, latent: through_fp8(latent)))
        if not norms:
            changes.enter_context(mock.patch("torch.nn.functional.scaled_dot_product_attention", rounded))
        yield


def tolerance(device, form):
    return _GPU if device != "cpu" else _CPU_QUANTISED if form == "gguf-quant" else _CPU_FLOAT


def logit_error(actual, expected):
    """The worst position's error, relative to the spread of its logits. NaN compares as too large."""
    errors = np.sqrt(np.mean((actual - expected) ** 2, axis=-1)) / expected.std(axis=-1)
    return np.inf if np.isnan(errors).any() else float(errors.max())


def agreement_and_divergence(actual, expected):
    """The share of positions with the same top token, and the mean KL divergence."""
    divergences = []
    for rows in zip(actual, expected, strict=True):
        ours, theirs = (torch.from_numpy(row).double().log_softmax(-1) for row in rows)
        divergences.append(float((theirs.exp() * (theirs - ours)).sum()))
    return float(np.mean(actual.argmax(-1) == expected.argmax(-1))), float(np.mean(divergences))


def random_tokens(model, count, seed=0):
    return np.random.default_rng(seed).integers(model.vocab_size, size=count).tolist()


def greedy_requests(model, lengths, max_tokens):
    return [Request(tuple(random_tokens(model, n, seed)), max_tokens) for seed, n in enumerate(lengths)]


def assert_greedy(model, request, tokens, bound):
    """Every token is `transformers`' choice after the same history, or ties with it within rounding."""
    assert len(tokens) == request.max_tokens
    logits = model.logits([*request.prompt, *tokens[:-1]])[len(request.prompt) - 1 :]
    shortfall = logits.max(axis=-1) - logits[np.arange(len(tokens)), tokens]
    assert (shortfall <= 3 * bound * logits.std(axis=-1)).all()


@functools.lru_cache(16)
def _logits(model, tokens):
    return model.logits([*tokens])


def assert_logprobs(model, request, answer, bound):
    """Those that were asked for are all there, and are `transformers`' within rounding.

    `bound` is on a row's root mean square, and these are the worst of thousands of differences between two logits.
    """
    tokens, split = [*request.prompt, *answer.tokens], len(request.prompt) - 1
    logits = _logits(model, tuple(tokens[:-1]))
    expected = torch.from_numpy(logits).double().log_softmax(-1).numpy()
    parts = (
        (request.prompt_logprobs, answer.prompt_logprobs, range(split)),
        (request.logprobs, answer.logprobs, range(split, len(logits))),
    )
    for count, entries, positions in parts:
        for position, entry in zip(() if count is None else positions, entries, strict=True):
            row, margin = expected[position], 5 * bound * logits[position].std()
            ids, values = [token for token, _ in entry.likeliest], [value for _, value in entry.likeliest]
            assert len({*ids}) == len(ids) == count
            assert values == sorted(values, reverse=True)
            np.testing.assert_allclose([entry.chosen, *values], row[[tokens[position + 1], *ids]], rtol=0, atol=margin)
            np.testing.assert_allclose(values, np.sort(row)[::-1][:count], rtol=0, atol=margin)
