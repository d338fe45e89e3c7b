"""However the work is divided, the result is the same: to the bit on the CPU, and up to rounding elsewhere."""

import numpy as np
import pytest

from ktray.messages.generation import Request, Sampling
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import assert_greedy, greedy_requests, logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model

FORM = "safetensors"
ROUNDING = 1e-3  # of sums taken in another order, which the float16 cache can magnify
ON_THE_CPU = {"gpu_expert_cache": 0, "expert_streaming": False}  # so that every expert goes through the mailbox


@pytest.fixture(params=["qwen3", "deepseek_v3"])
def model(request):
    return tiny_model(request.param, FORM)


@pytest.fixture(params=CPU_AND_GPU)
def device(request):
    return request.param


def logits_with(model, device, **options):
    with Pipeline(model.path, device, chunk_size=16, **ON_THE_CPU | options) as pipeline:
        return pipeline.logits([random_tokens(model, 40)], prefill=25)[0]


@pytest.mark.parametrize("options", [{"stages": 2}, {"stages": 3}, {"shared_memory": False}], ids=str)
def test_stages_and_the_relay_change_no_bit(model, device, options):
    assert np.array_equal(logits_with(model, device, **options), logits_with(model, device))


@pytest.mark.parametrize("form", [FORM, "gguf-quant"])
@pytest.mark.parametrize("shards", [2, 4])
def test_shards_add_up(shards, form, device):
    """With quantised blocks, 768 columns leave one of four shards nothing of each expert."""
    model = tiny_model("qwen3", form)
    logits = logits_with(model, device, shards=shards)
    exact = device == "cpu" and form == FORM
    assert logit_error(logits, logits_with(model, device)) < (ROUNDING if exact else tolerance(device, form))


@pytest.mark.gpu
@pytest.mark.parametrize("shared_memory", [True, False])
def test_copying_through_a_pinned_buffer_changes_no_bit(model, shared_memory):
    copied = logits_with(model, "cuda", cuda_registration=False, shared_memory=shared_memory)
    assert np.array_equal(copied, logits_with(model, "cuda"))


@pytest.mark.gpu
def test_a_refused_registration_falls_back_to_copying(model):
    from cuda.bindings import driver

    tokens, taken = random_tokens(model, 40), []

    def make_the_driver_refuse(mailboxes):
        """It will not register memory twice."""
        taken.append(mailboxes[0][1])
        assert not driver.cuMemHostRegister(taken[0].address, taken[0].layout.size, 0)[0]

    expected = logits_with(model, "cuda", shards=2)
    with Pipeline(
        model.path, "cuda", shards=2, chunk_size=16, before_stages=make_the_driver_refuse, **ON_THE_CPU
    ) as pipeline:
        (logits,) = pipeline.logits([tokens], prefill=25)
        assert "pinned buffer" in pipeline.stages[0].device.exchange.notes[0]
    driver.cuMemHostUnregister(taken[0].address)
    assert logit_error(logits, expected) < tolerance("cuda", FORM)


@pytest.mark.gpu
@pytest.mark.parametrize("form", [FORM, "gguf-quant"])
@pytest.mark.parametrize(
    "options",
    [
        {"gpu_expert_layers": "1"},
        {"gpu_expert_layers": "0-3", "stages": 2},
        {"gpu_expert_cache": None},
        {"gpu_expert_cache": 0},
        {"cuda_graphs": False},
        {"cuda_registration": False, "shards": 2},
        {"experts_from_disk": True, "shards": 2},
    ],
    ids=str,
)
def test_experts_match_transformers_wherever_they_are(form, options):
    model = tiny_model("deepseek_v3", form)
    tokens = random_tokens(model, 90)
    with Pipeline(model.path, "cuda", chunk_size=48, **options) as pipeline:
        (logits,) = pipeline.logits([tokens], prefill=70)
    assert logit_error(logits, model.logits(tokens)) < tolerance("cuda", form)


def test_a_sequence_is_the_same_alone_and_in_a_batch(model, device):
    sequences = [random_tokens(model, length, seed) for seed, length in enumerate([40, 33, 9, 50])]
    with Pipeline(model.path, device, chunk_size=64) as pipeline:
        together = pipeline.logits(sequences, prefill=20)
        for tokens, logits in zip(sequences, together, strict=True):
            (alone,) = pipeline.logits([tokens], prefill=5)
            assert logit_error(logits, alone) <= (0 if device == "cpu" else tolerance(device, FORM))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stages": 3},
        {"stages": 2, "micro_batches": 2},
        {"stages": 2, "shards": 2, "shared_memory": False},
    ],
    ids=str,
)
def test_the_engine_generates_what_transformers_would(model, device, options):
    requests = greedy_requests(model, [3, 70, 17, 1, 32, 9], 12)
    with Pipeline(model.path, device, chunk_size=32, **options) as pipeline:
        for request, tokens in zip(requests, pipeline.generate(requests), strict=True):
            assert_greedy(model, request, tokens, tolerance(device, FORM))


@pytest.mark.parametrize("stages", [1, 2])
def test_a_preempted_request_goes_on_as_it_would_have(model, device, stages):
    requests = greedy_requests(model, [10, 20, 5, 12], 40)
    with Pipeline(model.path, device, kv_tokens=96, chunk_size=32, stages=stages) as pipeline:
        crowded = pipeline.generate(requests)
        assert pipeline.engine.stats(0).preemptions > 0
    for request, tokens in zip(requests, crowded, strict=True):
        assert_greedy(model, request, tokens, tolerance(device, FORM))


def test_seeded_sampling_survives_batching_and_preemption(model):
    requests = [Request(tuple(random_tokens(model, 12)), 40, Sampling(1.5, 50, 0.95, seed)) for seed in range(4)]
    with Pipeline(model.path, kv_tokens=96, chunk_size=32) as pipeline:
        crowded = pipeline.generate(requests)
        assert pipeline.engine.stats(0).preemptions > 0
        assert crowded == [pipeline.generate([request])[0] for request in requests]
    assert len(set(map(tuple, crowded))) == 4
