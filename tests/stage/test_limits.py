"""Warm-up and steps fit their buffers at the edges of the settings, which is where KTransformers crashes.

The failures that concern processes (CUDA IPC, `mbind`) are in tests/cli/test_restricted_host.py.
"""

import pytest

from ktray.messages.generation import Request
from tests.support.devices import DEVICES
from tests.support.oracle import assert_greedy, greedy_requests, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model

FORM = "safetensors"

pytestmark = [
    pytest.mark.parametrize("device", DEVICES),
    pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"]),
]


def check(model, device, requests, **options):
    with Pipeline(model.path, device, **options) as pipeline:
        for request, tokens in zip(requests, pipeline.generate(requests), strict=True):
            assert_greedy(model, request, tokens, tolerance(device, FORM))


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_small_batch_sizes(family, device, batch):
    model = tiny_model(family, FORM)
    check(model, device, greedy_requests(model, [5, 20, 11, 2], 8), max_batch_size=batch, chunk_size=256)


@pytest.mark.parametrize("stages", [1, 3])
def test_the_smallest_pool_can_be_filled_to_its_last_token(family, device, stages):
    model = tiny_model(family, FORM)
    requests = [Request(tuple(random_tokens(model, length)), 16 - length) for length in (1, 8, 15)]
    check(model, device, requests, kv_tokens=2, stages=stages, max_batch_size=16)


@pytest.mark.parametrize("chunk", [16, 100, 256, 512, pytest.param(4096, marks=pytest.mark.slow)])
def test_chunk_sizes_with_prompts_that_overflow_them(family, device, chunk):
    model = tiny_model(family, FORM)
    check(
        model,
        device,
        greedy_requests(model, [7, chunk + 3], 4),
        chunk_size=chunk,
        kv_tokens=chunk + 64,
        stages=2,
    )
