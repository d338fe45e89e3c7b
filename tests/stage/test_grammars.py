"""Grammars and the end of reasoning, and the life of the last stage's guides."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ktray.errors import RequestError
from ktray.messages.generation import Request, Sampling, Steering
from ktray.stage import constraint
from tests.support.devices import CPU_AND_GPU
from tests.support.pipeline import Pipeline, answer_of, answers_of, until_idle
from tests.support.worded import ENDLESS_GRAMMAR, worded_model

PATTERN = r"[a-z]{20,30}(,[0-9]{3}){5}é日"
GRAMMAR = f"start: /{PATTERN}/"


def request_for(worded, seed=0, max_tokens=80, **steering):
    return Request((5, 6, seed), max_tokens, Sampling(1.0, seed=seed), worded.ends, steering=Steering(**steering))


async def until_guides_are(count, pipeline):
    async with asyncio.timeout(120):
        while len(pipeline.stages[-1].sampler.guides.by_number) != count:
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("options", [{}, {"stages": 2, "micro_batches": 2, "max_stall": 1e-9}], ids=str)
def test_a_grammar_holds_through_preemptions_and_ends_its_request(device, options):
    worded = worded_model()
    requests = [request_for(worded, seed, grammar=GRAMMAR, min_p=0.1, presence_penalty=1.0) for seed in range(6)]
    with Pipeline(worded.path, device, kv_tokens=96, **options) as pipeline:
        answers = pipeline.answers(requests)
        assert pipeline.engine.stats(0).preemptions > 0
        assert not any(b"[a-z]" in plan.encode() for plan in pipeline.steps)
        if device == "cpu":
            assert pipeline.generate(requests[-1:]) == [[*answers[-1].tokens]]
    for answer in answers:
        assert answer.finish_reason == "stop"
        assert re.fullmatch(PATTERN, worded.text(answer.tokens))


def test_no_bias_brings_a_hidden_token_padding_or_an_early_end():
    worded = worded_model()
    hidden = worded.tokenizer.token_to_id("<|im_start|>"), worded.model.vocab_size - 1, *worded.ends
    request = request_for(worded, grammar="start: /(?s:.){5,9}/", logit_bias=tuple((token, 99.0) for token in hidden))
    own_stop = replace(request, stop_tokens=frozenset(hidden[:1]))
    with Pipeline(worded.path) as pipeline:
        answer, other = pipeline.answers([request, own_stop])
    assert 5 <= len(worded.text(answer.tokens)) <= 9
    assert other.tokens == (*answer.tokens[:-1], hidden[0])


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("whole_tag", [True, False])
def test_a_budget_closes_the_think_block_and_then_the_grammar_holds(device, whole_tag):
    worded, budgets = worded_model(whole_tag), (0, 1, 7)
    tag = tuple(worded.tokenizer.encode("</think>").ids)
    bias = (*((token, 50.0) for token in worded.ends), (tag[0], -50.0))
    reasoning = {"in_reasoning": True, "logit_bias": bias, "grammar": GRAMMAR}
    requests = [request_for(worded, reasoning_budget=budget, **reasoning) for budget in budgets]
    free = request_for(worded, in_reasoning=True, reasoning_budget=0, logit_bias=bias)
    with Pipeline(worded.path, device) as pipeline:
        *answers, unconstrained = pipeline.answers([*requests, free])
    assert (len(tag) == 1) == whole_tag
    for budget, answer in zip(budgets, answers, strict=True):
        assert answer.tokens[budget : budget + len(tag)] == tag
        assert re.fullmatch(PATTERN, worded.text(answer.tokens[budget + len(tag) :]))
    assert worded.text(unconstrained.tokens) == "</think>"


@pytest.mark.parametrize("spelling", [["</think>"], ["<", "</", "t", "h", "i", "n", "k", ">"]])
def test_the_model_may_close_the_block_itself_in_any_spelling(spelling):
    """Falling biases and a penalty spell it out. The token that would run on past the tag is tempted last of all."""
    worded = worded_model()
    *start, last = tokens = [*map(worded.tokenizer.token_to_id, spelling)]
    bias = {token: 1000.0 - 50 * place for place, token in enumerate(tokens)}
    bias[worded.tokenizer.token_to_id(">{")] = bias[last] + 25 if start else 0
    steering = {"logit_bias": (*bias.items(),), "presence_penalty": 1000.0, "grammar": GRAMMAR}
    request = request_for(worded, in_reasoning=True, reasoning_budget=20, **steering)
    with Pipeline(worded.path) as pipeline:
        (answer,) = pipeline.generate([request])
    assert answer[: len(tokens)] == tokens
    assert re.fullmatch(PATTERN, worded.text(answer[len(tokens) :]))


@pytest.mark.parametrize("device", CPU_AND_GPU)
def test_a_grammar_that_fails_takes_no_other_request_with_it(device):
    worded = worded_model()
    healthy = [request_for(worded, grammar=GRAMMAR), Request((1, 2), 30)]
    failing = [request_for(worded, grammar=grammar) for grammar in (ENDLESS_GRAMMAR, "start: (", 'start: "a" "b"')]
    failing[-1] = replace(failing[-1], stop_tokens=frozenset([worded.model.vocab_size]))  # so it cannot end

    async def scenario(engine):
        answers = await answers_of(engine, healthy + failing)
        await until_guides_are(0, pipeline)
        await until_idle(engine)
        return answers

    with Pipeline(worded.path, device) as pipeline:
        guided, plain, *errors = pipeline.run(scenario)
    assert re.fullmatch(PATTERN, worded.text(guided.tokens))
    assert len(plain.tokens) == 30
    for error, cause in zip(errors, ["Too many items", "Expected", "no token"], strict=True):
        assert isinstance(error, RequestError)
        assert cause in str(error)


def test_a_finished_grammar_ends_before_min_tokens_and_a_stop_token_that_is_text_keeps_its_place_in_it():
    worded = worded_model()
    comma = worded.tokenizer.token_to_id(",")
    short = request_for(worded, grammar='start: "no"', min_tokens=30)
    listing = replace(request_for(worded, grammar=GRAMMAR), stop_tokens=worded.ends | {comma})
    with Pipeline(worded.path) as pipeline:
        first, second = pipeline.generate([short, listing])
    assert worded.text(first) == "no"
    assert re.fullmatch("[a-z]{20,30},", worded.tokenizer.decode(second))


def test_without_a_tokenizer_a_grammar_is_refused():
    worded = worded_model()
    with Pipeline(worded.model.path) as pipeline, pytest.raises(RequestError, match="--tokenizer"):
        pipeline.generate([request_for(worded, grammar=GRAMMAR)])


def test_others_are_served_while_a_guide_is_opened_and_it_is_closed_even_if_its_request_has_left():
    worded, release = worded_model(), threading.Event()

    async def scenario(engine):
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))  # which opens guides, so that this holds them up
        loop.run_in_executor(None, release.wait)
        try:
            leaving, staying = (asyncio.create_task(answer_of(engine, request)) for request in requests)
            assert len((await answer_of(engine, Request((1, 2), 20))).tokens) == 20
            assert engine.stats(0).waiting == 2
            leaving.cancel()
        finally:
            release.set()
        assert (await staying).finish_reason == "stop"
        await until_guides_are(0, pipeline)

    requests = [request_for(worded, seed, grammar=GRAMMAR) for seed in range(2)]
    with Pipeline(worded.path, max_batch_size=1) as pipeline:
        pipeline.run(scenario)


def test_a_grammar_is_compiled_once_for_all_choices_which_hold_up_no_other_and_leave_at_once(monkeypatch):
    worded, compiled, release, compile_grammar = worded_model(), [], threading.Event(), constraint.LLMatcher
    slow, abandoned = GRAMMAR, 'start: "abandoned"'

    def compile_slowly(tokenizer, grammar, **options):
        compiled.append(grammar)
        assert grammar not in (slow, abandoned) or release.wait(120)
        return compile_grammar(tokenizer, grammar, **options)

    async def scenario(engine):
        staying, leaving = (
            asyncio.ensure_future(answers_of(engine, [request_for(worded, seed, grammar=each) for seed in range(12)]))
            for each in (slow, abandoned)
        )
        try:
            while len(compiled) < 2:
                await asyncio.sleep(0.01)
            assert worded.text((await answer_of(engine, request_for(worded, grammar='start: "no"'))).tokens) == "no"
            leaving.cancel()
            await asyncio.wait([leaving])
            assert engine.stats(0).waiting == 12
        finally:
            release.set()
        texts = {worded.text(answer.tokens) for answer in await staying}
        await until_guides_are(0, pipeline)
        return texts

    monkeypatch.setattr(constraint, "LLMatcher", compile_slowly)
    with Pipeline(worded.path) as pipeline:
        texts = pipeline.run(scenario)
    assert sorted(compiled) == sorted([slow, abandoned, 'start: "no"'])
    assert len(texts) == 12
    assert all(re.fullmatch(PATTERN, text) for text in texts)


def test_a_long_queue_has_few_guides_and_cancelling_frees_them():
    worded = worded_model()
    endless = request_for(worded, max_tokens=1000, grammar="start: /a{2000}/", logit_bias=((1, 1.0),))

    async def scenario(engine):
        tasks = [asyncio.create_task(answer_of(engine, endless)) for _ in range(8)]
        await until_guides_are(2, pipeline)
        while len(pipeline.steps) < 20:
            assert len(pipeline.stages[-1].sampler.guides.by_number) <= 2
            await asyncio.sleep(0.001)
        for task in tasks:
            task.cancel()
        await until_idle(engine)
        assert (await answer_of(engine, request_for(worded, grammar=GRAMMAR))).finish_reason == "stop"
        await until_guides_are(0, pipeline)

    with Pipeline(worded.path, max_batch_size=1) as pipeline:
        pipeline.run(scenario)


def test_a_guide_is_closed_when_its_request_ends_even_if_nobody_reads_on():
    worded = worded_model()

    async def scenario(engine):
        outputs = engine.generate(request_for(worded, grammar=GRAMMAR))
        await anext(outputs)
        await until_guides_are(0, pipeline)
        await outputs.aclose()

    with Pipeline(worded.path) as pipeline:
        pipeline.run(scenario)
