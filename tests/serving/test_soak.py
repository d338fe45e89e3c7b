"""Twenty minutes of many clients in a pool too small for them. Some hang up, some send nonsense, and actors die."""

import contextlib
import itertools
import random
import re
import signal
import statistics
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

import openai
import psutil
import pytest

from ktray.messages.generation import Steering
from tests.support.server import Server
from tests.support.streams import stream_of, varied_requests
from tests.support.tiny import tiny_model

CLIENTS, KILLS = 64, 10
ROUND_SECONDS = 120  # from one kill to the next
VICTIMS = ["ShardActor", "StageActor", "KVCacheManager", "NodeActor"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(KILLS * ROUND_SECONDS + 900)]


def memory_of(server):
    """By the kind of process. Files are left out, and the object store counts once."""
    sizes = Counter()
    for process in server.processes():
        with contextlib.suppress(OSError, psutil.Error):  # an idle worker may end meanwhile
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kibibytes = sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
            sizes[process.name().partition(".")[0]] += kibibytes << 10
    return sizes


def tokens_of(client, request, most_chunks=None):
    with stream_of(client, request) as stream:
        choices = [chunk.choices[0] for chunk in itertools.islice(stream, most_chunks)]
    return [token for choice in choices for token in getattr(choice, "token_ids", None) or []]


def test_answers_stay_the_same_and_nothing_leaks():
    model, shapes = tiny_model("qwen3", "gguf-quant"), random.Random(0)
    lengths = [(shapes.choice([1, 20, 150, 900]), shapes.choice([1, 30, 200])) for _ in range(12)]
    requests = [request for shape in lengths for request in varied_requests(model, 2, *shape)]
    requests += [replace(request, steering=Steering(presence_penalty=0.5)) for request in requests[::3]]

    def client(seed):
        rng, counts = random.Random(seed), Counter()
        while time.monotonic() < end:
            request, mood = rng.choice(requests), rng.choices(["whole", "hang up", "nonsense"], [6, 3, 1])[0]
            if mood == "whole":
                assert tokens_of(server.client, request) == alone[request]
            elif mood == "hang up":
                tokens = tokens_of(server.client, request, rng.randrange(3))
                assert tokens == alone[request][: len(tokens)]
            else:
                with pytest.raises(openai.BadRequestError):
                    server.client.completions.create(model="any", prompt=[1] * 3000)
            counts[mood] += 1
        return counts

    options = ["--device", "cpu", "--stages", 2, "--kv-tokens", 2048, "--chunk-size", 64, "--no-log-requests"]
    with Server(model.path, *options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        server.wait_until_ready()
        alone = {request: tokens_of(server.client, request) for request in requests}
        start, sizes = time.monotonic(), []
        end = start + KILLS * ROUND_SECONDS
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        for kill in range(KILLS):
            wait(clients, start + (kill + 0.25) * ROUND_SECONDS - time.monotonic())
            victim = shapes.choice(server.processes(VICTIMS[kill % len(VICTIMS)]))
            victim.send_signal(signal.SIGSTOP if kill % 3 == 2 else signal.SIGKILL)
            wait(clients, start + (kill + 1) * ROUND_SECONDS - time.monotonic())
            sizes.append(memory_of(server))
            print(f"{sizes[-1].total() >> 20} MiB:", {name: size >> 20 for name, size in sizes[-1].most_common(12)})
        print(sum((each.result() for each in clients), Counter()))
        server.wait_until_idle()
        assert server.stats()["preemptions"] > 0
        assert server.metric("actor_restarts_total") == KILLS
        statuses = {s.labels["status"] for s in server.samples() if s.name == "ktray:http_requests_total"}
        assert statuses <= {"200", "400", "499"}
    totals = [size.total() for size in sizes]
    assert statistics.mean(totals[-3:]) < 1.05 * statistics.mean(totals[1:4])
