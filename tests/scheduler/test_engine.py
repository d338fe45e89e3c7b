import asyncio
import math

import pytest

from ktray.errors import UnavailableError
from ktray.messages.generation import Request, Sampling, Steering
from ktray.scheduler.checks import check_request
from tests.support.pipeline import Pipeline, generate_all, until_idle
from tests.support.tiny import tiny_model

PROMPT = (5, 6, 7)


@pytest.fixture
def pipeline():
    with Pipeline(tiny_model("granite", "safetensors").path, max_batch_size=1, chunk_size=16) as pipeline:
        yield pipeline


def test_a_stop_token_ends_the_request_and_the_overshoot_is_dropped(pipeline):
    (tokens,) = pipeline.generate([Request(PROMPT, 20)])
    stop = tokens[5]

    async def scenario(engine):
        return [output async for output in engine.generate(Request(PROMPT, 20, stop_tokens=frozenset([stop])))]

    outputs = pipeline.run(scenario)
    assert [token for output in outputs for token in output.tokens] == tokens[: tokens.index(stop) + 1]
    assert [output.finish_reason for output in outputs] == [None] * (len(outputs) - 1) + ["stop"]


def test_tokens_held_back_for_coalescing_go_out_even_if_no_more_come(pipeline):
    async def scenario(engine):
        run_step = pipeline.run_step
        pipeline.run_step = lambda plan: run_step(plan) if plan.step < 5 else asyncio.Future()
        outputs, tokens = engine.generate(Request(PROMPT, 100)), []
        async with asyncio.timeout(60):
            while len(tokens) < 5:
                tokens += (await anext(outputs)).tokens
        return tokens

    assert pipeline.run(scenario) == pipeline.generate([Request(PROMPT, 5)])[0]


@pytest.mark.parametrize(("prompt", "depth"), [((1,), 3), ((1,) * 900, 2)])
def test_fewer_steps_are_queued_for_a_prompt_than_for_a_stream(pipeline, prompt, depth):
    async def scenario(engine):
        queued = []
        pipeline.run_step = lambda plan: queued.append(plan) or asyncio.Future()
        request = asyncio.create_task(generate_all(engine, [Request(prompt, 100)]))
        while not queued:
            await asyncio.sleep(0)
        request.cancel()
        return len(queued)

    assert pipeline.run(scenario) == depth


def test_cancelling_frees_a_decoding_a_prefilling_and_a_queued_request(pipeline):
    async def scenario(engine):
        decoding = engine.generate(Request(PROMPT, 1000))
        await anext(decoding)
        prefilling, queued = (asyncio.create_task(generate_all(engine, [Request((1,) * 900, 100)])) for _ in range(2))
        await decoding.aclose()
        while engine.stats(0).free_pages > 10:
            await asyncio.sleep(0)
        assert (engine.stats(0).running, engine.stats(0).waiting) == (1, 1)
        queued.cancel()
        prefilling.cancel()
        return await until_idle(engine)

    assert pipeline.run(scenario).decode_tokens < 100


@pytest.mark.parametrize("request_", [Request((), 1), Request(PROMPT, 0), Request(PROMPT, 1022), Request((499,), 1)])
def test_a_request_that_does_not_fit_never_reaches_a_stage(pipeline, request_):
    with pytest.raises(ValueError, match=r"context|token ids"):
        pipeline.generate([request_])
    assert pipeline.engine.stats(0).waiting == 0


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"steering": Steering(logit_bias=((499, 1.0),))}, "token ids"),
        ({"steering": Steering(logit_bias=((-1, 1.0),))}, "token ids"),
        ({"steering": Steering(logit_bias=((1, math.nan),))}, "finite"),
        ({"steering": Steering(frequency_penalty=math.inf)}, "finite"),
        ({"steering": Steering(repetition_penalty=0)}, "above 0"),
        ({"steering": Steering(min_p=1.5)}, "min_p"),
        ({"steering": Steering(in_reasoning=True, reasoning_budget=-1)}, "negative"),
        ({"steering": Steering(grammar='start: "a"')}, "stop tokens"),
        ({"steering": Steering(grammar='start: "\ud800"'), "stop_tokens": frozenset([0])}, "Unicode"),
        ({"sampling": Sampling(seed=-1)}, "seed"),
        ({"sampling": Sampling(math.inf)}, "temperature"),
        ({"sampling": Sampling(1.0, top_k=-(2**40))}, "top_k"),
        ({"logprobs": 21}, "alternatives"),
        ({"prompt_logprobs": -1}, "alternatives"),
    ],
)
def test_nor_does_one_with_a_value_out_of_range(fields, cause):
    with pytest.raises(ValueError, match=cause):
        check_request(Request(PROMPT, 1, **fields), 1024, 499)


def test_a_failed_step_ends_open_and_later_requests_with_its_cause(pipeline):
    async def scenario(engine):
        outputs = engine.generate(Request(PROMPT, 1000))
        await anext(outputs)
        pipeline.mailboxes[0][0].header.fail("out of luck")
        for stream in (outputs, engine.generate(Request(PROMPT, 1))):
            with pytest.raises(UnavailableError, match="expert shard 0 failed: out of luck"):
                _ = [output async for output in stream]

    pipeline.run(scenario)
