"""Log-probabilities of answers and prompts, against `transformers`."""

from dataclasses import replace

import pytest
import torch

from ktray.messages.generation import Request, Sampling, Steering
from ktray.stage.logprobs import LogprobQueue
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, assert_logprobs, random_tokens, tolerance
from tests.support.pipeline import Pipeline, answers_of, until_idle
from tests.support.tiny import tiny_model

FORM = "safetensors"

pytestmark = pytest.mark.parametrize("device", CPU_AND_GPU)


@pytest.fixture
def model():
    return tiny_model("qwen3", FORM)


def scored(model, length, max_tokens=1, likeliest=1):
    return Request(tuple(random_tokens(model, length, length)), max_tokens, logprobs=1, prompt_logprobs=likeliest)


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": 1}, {"chunk_size": 256, "max_batch_size": 40}, {"chunk_size": 16, "stages": 2}],
    ids=str,
)
def test_many_prompts_at_once_in_chunks_of_any_size(model, device, options):
    lengths = [1, 2, 17, 33, 70, *[2, 3, 4] * 12]
    requests = [scored(model, length, 2, 20 * i % 21) for i, length in enumerate(lengths)]
    requests += [replace(requests[2], logprobs=None), replace(requests[3], prompt_logprobs=None, logprobs=0)]
    with Pipeline(model.path, device, **options) as pipeline:
        for request, answer in zip(requests, pipeline.answers(requests), strict=True):
            assert_logprobs(model, request, answer, tolerance(device, FORM))


def test_they_are_the_models_own_whatever_steers_the_answer(model, device):
    request = Request((5, 6), 12, Sampling(2.0), steering=Steering(((9, 30.0),), 1.5, 1.0, 2.0, 0.5), logprobs=20)
    with Pipeline(model.path, device) as pipeline:
        (answer,) = pipeline.answers([request])
    assert answer.tokens[0] == 9
    assert_logprobs(model, request, answer, tolerance(device, FORM))


def test_a_prompt_is_scored_in_full_cold_warm_and_while_another_fills_its_pages(model, device):
    first, second = scored(model, 70, 4), scored(model, 90, 4)
    plain = [Request(request.prompt, 4) for request in (first, second)]

    async def scenario(engine):
        answers = []
        for requests in ([first], [plain[0]], [first], [plain[1], second, second, plain[1]], [plain[1]]):
            answers += zip(requests, await answers_of(engine, requests), strict=True)
            await until_idle(engine)
        return answers

    with Pipeline(model.path, device, chunk_size=32) as pipeline:
        answers = pipeline.run(scenario)
    assert [answer.cached_tokens for _, answer in answers] == [0, 64, 0, 0, 0, 0, 80, 80]
    for request, answer in answers:
        assert_logprobs(model, request, answer, tolerance(device, FORM))
        assert_greedy(model, request, answer.tokens, tolerance(device, FORM))


@pytest.mark.parametrize("options", [{}, {"stages": 3, "shared_memory": False, "cache_ram": "0"}], ids=str)
def test_they_survive_preemptions_and_runs_of_layers(model, device, options):
    requests = [scored(model, length, 50, 3) for length in (4, 20, 35, 40)]
    with Pipeline(model.path, device, kv_tokens=160, chunk_size=16, max_stall=1e-9, **options) as pipeline:
        answers = pipeline.answers(requests)
        assert pipeline.engine.stats(0).preemptions > 0
        assert any(plan.layers and plan.scores_prompts for plan in pipeline.steps)
    for request, answer in zip(requests, answers, strict=True):
        assert_logprobs(model, request, answer, tolerance(device, FORM))


def test_a_stop_drops_those_of_the_overshoot(model, device):
    request = Request((5, 6), 20, stop_tokens=frozenset([9]), steering=Steering(((9, 100.0),)), logprobs=0)
    with Pipeline(model.path, device) as pipeline:
        (answer,) = pipeline.answers([request])
    assert (answer.tokens, len(answer.logprobs), answer.finish_reason) == ((9,), 1, "stop")


def test_every_value_is_finite_in_a_vocabulary_of_real_size(device):
    logits = torch.full((32, 151_936), -torch.inf, device=device)
    logits[:, 151_935], logits[1] = 0.0, torch.nan
    queue = LogprobQueue(32, logits.shape[1], logits.device)
    queue.put(logits.log_softmax(1), torch.zeros(32, dtype=torch.int32, device=device))
    if logits.is_cuda:
        torch.cuda.synchronize()
    table = queue.take(32, 2)
    assert table[0, [0, 1, 2, 4]].tolist() == [-9999, 151_935, 0, -9999]
    assert table[1, ::2].tolist() == [-9999] * 3
