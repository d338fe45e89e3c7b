"""Many clients at once, in a pool too small for them, some of which hang up and some of which send nonsense."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ktray.messages.generation import Request
from tests.support.oracle import random_tokens
from tests.support.server import Server, complete
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow

CLIENTS = 24
SECONDS = 45  # for each of two rounds


def private_bytes(server):
    return sum(process.memory_full_info().uss for process in server.processes("ray::") if process.is_running())


def test_answers_stay_the_same_and_nothing_leaks():
    model = tiny_model("qwen3", "gguf-quant")
    shapes = random.Random(0)
    requests = [Request(tuple(random_tokens(model, shapes.randint(1, 150), seed)), 60) for seed in range(12)]

    def client(seed):
        rng, end, answered = random.Random(seed), time.monotonic() + SECONDS, 0
        while time.monotonic() < end:
            request, mood = rng.choice(requests), rng.random()
            ask = {"model": "any", "prompt": list(request.prompt), "max_tokens": 200}
            if mood < 0.3:
                with server.client.completions.create(**ask, stream=True) as stream:
                    next(iter(stream))
            elif mood < 0.4:
                with pytest.raises(openai.BadRequestError):
                    server.client.completions.create(**ask | {"prompt": [1] * 600})
            else:
                assert complete(server.client, request) == alone[request]
                answered += 1
        return answered

    options = ["--device", "cpu", "--stages", 2, "--kv-tokens", 512, "--chunk-size", 64]
    with Server(model.path, *options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.wait_until_ready()
        alone = {request: complete(server.client, request) for request in requests}
        sizes = []
        for _ in range(2):
            assert sum(pool.map(client, range(CLIENTS))) > 0
            server.wait_until_idle()
            sizes.append(private_bytes(server))
        assert server.stats()["preemptions"] > 0
    assert sizes[1] < 1.05 * sizes[0]
