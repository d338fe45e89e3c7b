"""Real stages give the same answer from a cached prefix: to the bit on the CPU, and up to rounding elsewhere."""

from dataclasses import replace

import pytest

from ktray.messages.generation import Request
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, greedy_requests, tolerance
from tests.support.pipeline import Pipeline, answer_alone, generate_all
from tests.support.tiny import tiny_model

FORM = "safetensors"
SIZES = {"kv_tokens": 256, "chunk_size": 40}


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_cold_and_cached_runs_match_transformers(family, device):
    model = tiny_model(family, FORM)
    request, filler = greedy_requests(model, [100, 240], 16)

    async def scenario(engine):
        answers = [await answer_alone(engine, each) for each in (request, request, filler, request)]
        return answers[:2] + answers[3:], engine.stats(0).cache.loaded

    with Pipeline(model.path, device, stages=2, **SIZES) as pipeline:
        answers, loaded = pipeline.run(scenario)
    assert ([cached for _, cached in answers], loaded) == ([0, 96, 96], 6)
    for tokens, _ in answers:
        assert_greedy(model, request, tokens, tolerance(device, FORM))
        assert tokens == answers[0][0] or device != "cpu"


@pytest.mark.parametrize("kv_dtype", ["float16", "fp8"])
@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_sharing_and_resuming_change_no_token(family, kv_dtype):
    model = tiny_model(family, "gguf-quant")
    common, *ends = greedy_requests(model, [70, 1, 9, 30], 120)
    requests = [replace(end, prompt=common.prompt + end.prompt) for end in ends]

    async def together(engine):
        return await generate_all(engine, requests), engine.stats(0)

    async def one_by_one(engine):
        return [await answer_alone(engine, request) for request in requests]

    with Pipeline(model.path, kv_dtype=kv_dtype, **SIZES) as pipeline:
        answers, stats = pipeline.run(together)
    with Pipeline(model.path, kv_dtype=kv_dtype, prefix_cache=False, **SIZES) as pipeline:
        assert pipeline.run(one_by_one) == [(tokens, 0) for tokens in answers]
    assert stats.preemptions > 0
    assert stats.cache.loaded > 0


def test_without_host_memory_only_the_pool_caches():
    request, filler = Request((5,) * 100, 2), Request((6,) * 250, 2)

    async def scenario(engine):
        return [(await answer_alone(engine, each))[1] for each in (request, request, filler, request)]

    with Pipeline(tiny_model("granite", FORM).path, cache_ram="0", **SIZES) as pipeline:
        assert pipeline.run(scenario) == [0, 96, 0, 0]


def test_each_named_key_has_its_own_cache_in_the_pool_and_in_host_memory():
    users = [("ana", ""), ("bo", ""), ("", ""), ("", "ana"), ("an", "a"), ("bo", "ana")]
    requests = [Request((5,) * 70, 2, cache_salt=salt, key_name=name) for name, salt in users]

    async def scenario(engine):
        return [(await answer_alone(engine, each))[1] for each in requests * 2], engine.stats(0).cache.loaded

    with Pipeline(tiny_model("granite", FORM).path, **SIZES) as pipeline:
        cached, loaded = pipeline.run(scenario)
    assert cached == [0] * len(users) + [64] * len(users)
    assert loaded > 0
