"""A prompt that goes through the model a run of layers at a time, with others' decode steps in between."""

import asyncio
import itertools
from array import array
from dataclasses import replace

import numpy as np
import pytest

from ktray.messages.generation import Request, Sampling
from ktray.messages.step import Chunk, StepPlan
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, greedy_requests, logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline, generate_all
from tests.support.tiny import tiny_model

FORM = "safetensors"
LAYER_BY_LAYER = {"max_stall": 1e-9, "chunk_size": 32}


@pytest.fixture(params=["qwen3", "deepseek_v3"])
def model(request):
    return tiny_model(request.param, FORM)


def logits_after_runs(pipeline, tokens, stops, dropped=()):
    """Of the prompt's last token. Another sequence decodes after each run, and only the first has `dropped` too."""
    prompt, seen, numbers = Chunk(tuple(tokens), 0, array("i", [3, 1]), None), [], itertools.count()
    ops, layers = pipeline.stages[-1].device.ops, pipeline.plan.model.layers
    sample = type(ops).sample
    ops.sample = lambda logits, *rest: seen.append(logits.to("cpu", copy=True).numpy()) or sample(ops, logits, *rest)
    plans = []
    for position, (start, stop) in enumerate(itertools.pairwise([0, *stops, layers])):
        plans.append(StepPlan(next(numbers), (Chunk((5,), position, array("i", [0]), None),)))
        chunk = replace(prompt, sampling=Sampling()) if stop == layers else prompt
        chunk = chunk if start else replace(chunk, tokens=(*tokens, *dropped))
        plans.append(StepPlan(next(numbers), (chunk,), range(start, stop) if stops else None))
    for plan, following in itertools.zip_longest(plans, plans[1:]):
        pipeline.step(plan, {}, lambda following=following: following)
    (logits,) = seen
    return logits


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("stages", [1, 2, 3])
def test_wherever_runs_end_the_logits_are_those_of_a_whole_step(model, device, stages):
    """Experts stay on the CPU, since a GPU that streams some of them may choose others from step to step."""
    options = {"stages": stages, "expert_streaming": False, "gpu_expert_cache": "0"}
    with Pipeline(model.path, device, chunk_size=32, **options) as pipeline:
        borders = range(1, pipeline.plan.model.layers)
        for seed, stops in enumerate([*([stop] for stop in borders), borders]):
            tokens = random_tokens(model, 24, seed)
            in_runs, whole = logits_after_runs(pipeline, tokens, stops), logits_after_runs(pipeline, tokens, [])
            assert np.array_equal(in_runs, whole)
            tokens = tokens[::-1]
            cut, whole = logits_after_runs(pipeline, tokens, stops, [9] * 8), logits_after_runs(pipeline, tokens, [])
            assert logit_error(cut, whole) <= (0 if device == "cpu" else tolerance(device, FORM))


async def beside_a_stream(engine, stream, requests):
    outputs = engine.generate(stream)
    tokens = [*(await anext(outputs)).tokens]

    async def rest():
        return tokens + [token async for output in outputs for token in output.tokens]

    first, others = await asyncio.gather(rest(), generate_all(engine, requests))
    return [first, *others]


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize(
    "options", [{}, {"stages": 2, "micro_batches": 2}, {"stages": 3, "shared_memory": False}], ids=str
)
def test_the_engine_cuts_prompts_by_layers_and_generates_what_transformers_would(model, device, options):
    stream, *requests = everything = greedy_requests(model, [3, 70, 17, 33], 24)
    with Pipeline(model.path, device, **LAYER_BY_LAYER, **options) as pipeline:
        answers = pipeline.run(lambda engine: beside_a_stream(engine, stream, requests))
        single_layers = {range(layer, layer + 1) for layer in range(pipeline.plan.model.layers)}
        assert single_layers <= {plan.layers for plan in pipeline.steps}
    for request, tokens in zip(everything, answers, strict=True):
        assert_greedy(model, request, tokens, tolerance(device, FORM))


def test_seeded_sampling_survives_runs_of_layers_with_preemption(model):
    lengths = [4, 50, 40, 9]
    requests = [Request(tuple(random_tokens(model, n, n)), 40, Sampling(1.5, 50, 0.95, n)) for n in lengths]
    with Pipeline(model.path, kv_tokens=160, stages=2, **LAYER_BY_LAYER) as pipeline:
        crowded = pipeline.generate(requests)
        assert pipeline.engine.stats(0).preemptions > 0
        assert any(plan.layers for plan in pipeline.steps)
        assert crowded == [pipeline.generate([request])[0] for request in requests]
