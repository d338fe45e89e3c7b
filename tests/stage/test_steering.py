"""Bias, penalties and min_p, against the logits processors of `transformers`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from ktray.messages.extras import Guidance
from ktray.messages.generation import Request, Sampling, Steering
from ktray.stage.guides import Guide
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model

FORM = "safetensors"
STEERINGS = [
    Steering(logit_bias=((3, 6.0), (400, 5.0), (7, -100.0))),
    Steering(repetition_penalty=1.8),
    Steering(repetition_penalty=0.4),
    Steering(presence_penalty=-2.0),
    Steering(logit_bias=((3, 14.0), (9, 12.0)), frequency_penalty=1.5),
    Steering(((3, 12.0), (9, 9.0)), 1.3, 0.7, 0.4, min_p=0.2),
]
WINDOWED = [
    Steering(((3, 12.0), (9, 9.0)), 1.8, 0.7, 0.4, penalty_window=3),
    Steering(((3, 14.0), (9, 12.0)), frequency_penalty=1.5, penalty_window=6),
    Steering(repetition_penalty=1.8, penalty_window=9, allowed_tokens=(3, 9, 20, 25, 400)),
]
LAYOUTS = [{}, {"stages": 2, "micro_batches": 2}, {"stages": 3, "shared_memory": False, "max_stall": 1e-9}]


@pytest.fixture
def model():
    return tiny_model("qwen3", FORM)


def steered(logits, request, answer):
    """Presence and frequency are by the formula in OpenAI's documentation."""
    steering, sampling = request.steering, request.sampling
    window = slice(-(steering.penalty_window or 0), None)
    history, answer = torch.tensor([[*request.prompt, *answer][window]]), answer[window]
    scores = torch.tensor(logits)[None]
    for token, bias in steering.logit_bias:
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(steering.repetition_penalty)(history, scores)
    counts = torch.bincount(torch.tensor(answer, dtype=torch.int64), minlength=len(logits))
    scores -= counts * steering.frequency_penalty + (counts > 0) * steering.presence_penalty
    if steering.allowed_tokens:
        scores = transformers.PrefixConstrainedLogitsProcessor(lambda *_: [*steering.allowed_tokens], 1)(
            history, scores
        )
    if sampling.temperature:
        warpers = [
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.MinPLogitsWarper(steering.min_p),
            transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
            *[transformers.TopPLogitsWarper(sampling.top_p)] * (sampling.top_p < 1),
        ]
        scores = transformers.LogitsProcessorList(warpers)(history, scores)
    return scores[0].numpy()


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("steering", STEERINGS + WINDOWED)
def test_a_guide_changes_logits_as_transformers_does(device, steering):
    rng, answer = np.random.default_rng(0), []
    request = Request((3, 20, 20, 31), 1, Sampling(0.5), steering=steering)
    guide = Guide(Guidance(0, steering, frozenset(), np.array(request.prompt, np.int32).tobytes()), None)
    for token in rng.choice([0, 3, 9, 20, 25, 150_000], 20).tolist():
        logits = rng.normal(0, 3, 150_001).astype(np.float32)
        row = torch.tensor(logits, device=device)
        guide.steer(row, 0.5)
        np.testing.assert_allclose(row.cpu().numpy() / 0.5, steered(logits, request, answer), rtol=1e-6, atol=1e-5)
        guide.accept(token)
        answer.append(token)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_greedy_answers_follow_the_steered_logits_through_preemptions(model, device, options):
    requests = [
        Request(tuple(random_tokens(model, 5 + 7 * seed, seed)), 40, steering=steering)
        for seed, steering in enumerate([*STEERINGS, Steering(), WINDOWED[-1]])
    ]
    with Pipeline(model.path, device, kv_tokens=160, chunk_size=32, **options) as pipeline:
        answers = pipeline.generate(requests)
        assert pipeline.engine.stats(0).preemptions > 0
    for request, tokens in zip(requests, answers, strict=True):
        assert len(tokens) == request.max_tokens
        penalty = request.steering.repetition_penalty
        for index, logits in enumerate(model.logits([*request.prompt, *tokens[:-1]])[len(request.prompt) - 1 :]):
            scores, error = steered(logits, request, tokens[:index]), 3 * tolerance(device, FORM) * logits.std()
            assert scores.max() - scores[tokens[index]] <= error * max(penalty, 1 / penalty)


@pytest.mark.parametrize(
    ("sampling", "steering"),
    [
        (Sampling(2.0), Steering(min_p=0.1)),
        (Sampling(0.8, 6), Steering(((3, 7.0), (9, 6.0)), repetition_penalty=1.4)),
        (Sampling(2.0, 0, 0.8), Steering(((3, 4.0),), min_p=0.1)),
    ],
)
def test_frequencies_match_the_steered_distribution(model, sampling, steering):
    """Of a second token, so that the answer's penalties count. A bias makes sure of the first, and then is undone."""
    steering = replace(steering, logit_bias=(*steering.logit_bias, (11, 60.0)), frequency_penalty=30.0)
    request = Request((3,), 2, sampling, steering=replace(steering, presence_penalty=32.0))
    with Pipeline(model.path, max_batch_size=40) as pipeline:
        answers = pipeline.generate([replace(request, sampling=replace(sampling, seed=seed)) for seed in range(800)])
    assert {first for first, _ in answers} == {11}
    expected = len(answers) * torch.tensor(steered(model.logits([3, 11])[-1], request, [11])).softmax(0).numpy()
    counts, kept = np.bincount([second for _, second in answers], minlength=model.vocab_size), expected > 0
    assert not counts[~kept].any()
    freedom, chi_squared = kept.sum() - 1, ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert freedom >= 3
    assert chi_squared < freedom + 4 * np.sqrt(2 * freedom)


def test_a_seed_repeats_whatever_else_is_in_the_batch(model):
    requests = [
        Request(tuple(random_tokens(model, 4 + 9 * seed, seed)), 30, Sampling(1.5, 50, 0.95, seed), steering=steering)
        for seed, steering in enumerate([*STEERINGS, Steering()])
    ]
    requests = [replace(request, logprobs=seed % 2 or None) for seed, request in enumerate(requests)]
    with Pipeline(model.path, kv_tokens=160, chunk_size=32, stages=2, max_stall=1e-9) as pipeline:
        crowded = pipeline.answers(requests)
        assert pipeline.engine.stats(0).preemptions > 0
        for request, answer in zip(requests, crowded, strict=True):
            (alone,) = pipeline.answers([request])
            assert (alone.tokens, alone.logprobs) == (answer.tokens, answer.logprobs)


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_extreme_values_harm_nothing(model, device):
    steerings = [
        Steering(((1, 1e300), (2, -1e300)), 1e-300, -1e300, -1e300, min_p=5e-324),
        Steering(tuple((token, -1e300) for token in range(model.vocab_size)), 1e300, 1e300, 1e300, min_p=1.0),
    ]
    samplings = [Sampling(), Sampling(1e30, 0, 0.5), Sampling(1e-300, 3), Sampling(1.0, 0, 0.0)]
    requests = [Request((1, 2), 4, sampling, steering=steering) for steering in steerings for sampling in samplings]
    with Pipeline(model.path, device) as pipeline:
        assert np.isin(pipeline.generate(requests), range(model.vocab_size)).all()


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_stop_tokens_wait_for_min_tokens_unless_nothing_else_is_allowed(model, device):
    eager = Steering(((7, 100.0), (8, 90.0)))
    steerings = [replace(eager, min_tokens=count) for count in (0, 1, 5)]
    steerings.append(Steering(min_tokens=5, allowed_tokens=(7,)))
    requests = [Request((1, 2), 9, stop_tokens=frozenset({7}), steering=steering) for steering in steerings]
    resumed = replace(requests[2], answered=(8, 8, 8))
    with Pipeline(model.path, device) as pipeline:
        assert pipeline.generate([*requests, resumed]) == [[7], [8, 7], [8] * 5 + [7], [7], [8, 8, 7]]


def test_plain_requests_put_nothing_more_into_steps(model):
    with Pipeline(model.path) as pipeline:
        pipeline.generate([Request((1, 2, 3), 5, Sampling(1.0))])
        assert not any(plan.extras for plan in pipeline.steps)
