"""The engine across failures, on real stages in this process."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import Request, Sampling, Steering
from tests.support.oracle import random_tokens
from tests.support.pipeline import Pipeline, answer_of, answers_of, until_idle
from tests.support.worded import worded_model

POISON = 498


@pytest.fixture(scope="module")
def pipeline():
    with Pipeline(worded_model().path, stages=2, chunk_size=16, max_batch_size=8) as pipeline:
        yield pipeline


@pytest.fixture(scope="module")
def requests():
    """With every kind of state that the last stage keeps."""
    worded = worded_model()
    prompt = tuple(token % POISON for token in random_tokens(worded.model, 70))
    steerings = [
        Steering(),
        Steering(repetition_penalty=1.5, frequency_penalty=1.0),
        Steering(grammar="start: /([a-c][0-9]){30}/"),
        Steering(grammar="start: /[x-z]{40}/", in_reasoning=True, reasoning_budget=9),
    ]
    return [
        Request(prompt[seed:], 40, Sampling(1.0, seed=seed), worded.ends, "", steering, logprobs, logprobs)
        for seed, (steering, logprobs) in enumerate(itertools.product(steerings, [None, 2]))
    ]


def failing(pipeline, scenario, fails):
    """A step for which `fails` holds is computed, but its result is lost."""

    async def lose(step):
        await step
        raise UnavailableError("a stage died")

    async def run(engine):
        run_step = pipeline.run_step
        pipeline.run_step = lambda plan: lose(run_step(plan)) if fails(plan) else run_step(plan)
        outcome = await scenario(engine)
        await until_idle(engine)
        return outcome

    return pipeline.run(run, recovers=True)


def content(answer):
    return replace(answer, cached_tokens=0)


@pytest.mark.parametrize("period", [7, 18])
def test_answers_are_the_same_however_often_steps_are_lost(pipeline, requests, period):
    expected = pipeline.answers(requests)

    def fails(plan):
        """But not in a trial, where a failure may rightly be taken for the request's doing."""
        return plan.step >= period and not pipeline.engine._quarantine._on_trial

    answers = failing(pipeline, lambda engine: answers_of(engine, requests), fails)
    assert len(pipeline.causes) > 2
    assert [*map(content, answers)] == [*map(content, expected)]


def test_a_request_goes_on_from_what_another_replica_answered(pipeline, requests):
    expected = pipeline.answers(requests)
    for cut in (1, 15):
        resumed = [
            replace(request, answered=answer.tokens[: min(cut, len(answer.tokens) - 1)], prompt_logprobs=None)
            for request, answer in zip(requests, expected, strict=True)
        ]
        for request, rest, whole in zip(resumed, pipeline.answers(resumed), expected, strict=True):
            assert request.answered + rest.tokens == whole.tokens
            assert rest.logprobs == whole.logprobs[len(request.answered) :]
            assert rest.finish_reason == whole.finish_reason


def test_a_failure_costs_a_long_prompt_only_its_last_page(pipeline):
    computed = []

    def fails(plan):
        computed.append(sum(chunk.size for chunk in plan.chunks))
        return plan.step == 40 and not pipeline.causes

    answer = failing(pipeline, lambda engine: answer_of(engine, Request((7,) * 500, 30)), fails)
    assert (len(answer.tokens), answer.cached_tokens, len(pipeline.causes)) == (30, 0, 1)
    assert sum(computed) <= 530 + 16 + pipeline.plan.steps_in_flight


@pytest.mark.parametrize("place", [0, 4, 8])
def test_a_request_that_always_brings_a_stage_down_fails_alone(pipeline, requests, place):
    expected = pipeline.answers(requests)
    mixed = [*requests[:place], Request((*range(20), POISON, 1), 5), *requests[place:]]

    def fails(plan):
        return any(isinstance(chunk.tokens, tuple) and POISON in chunk.tokens[:-1] for chunk in plan.chunks)

    answers = failing(pipeline, lambda engine: answers_of(engine, mixed), fails)
    assert isinstance(answers.pop(place), RequestError)
    assert len(pipeline.causes) in (3, 4)
    assert [*map(content, answers)] == [*map(content, expected)]


def test_a_request_may_come_and_another_go_while_the_engine_is_suspended(pipeline):
    request = Request((5, 6, 7), 20)

    async def scenario(engine):
        leaving = engine.generate(Request((1, 2), 900))
        await anext(leaving)
        engine.failed(UnavailableError("a shard died"))
        coming = asyncio.create_task(answer_of(engine, request))
        await leaving.aclose()
        return await coming

    (expected,) = pipeline.answers([request])
    assert failing(pipeline, scenario, lambda _: False) == expected
