"""Streams that stay open while a test disturbs the server."""

import secrets
from concurrent.futures import ThreadPoolExecutor

from ktray.messages.generation import Request, Sampling
from tests.support.oracle import random_tokens
from tests.support.server import wait_until


def varied_requests(model, count, length, max_tokens):
    """Every other one samples."""
    prompts = (tuple(random_tokens(model, length + seed, seed)) for seed in range(count))
    return [Request(prompt, max_tokens, Sampling(seed % 2, seed=seed)) for seed, prompt in enumerate(prompts)]


def stream_of(client, request, salt="", model="any"):
    return client.completions.create(
        model=model,
        prompt=list(request.prompt),
        max_tokens=request.max_tokens,
        temperature=request.sampling.temperature,
        seed=request.sampling.seed,
        presence_penalty=request.steering.presence_penalty,
        stream=True,
        extra_body={"return_token_ids": True, "ignore_eos": True, "cache_salt": salt},
    )


class Streams:
    """None of their prompts is cached."""

    def __init__(self, endpoint, requests, model="any"):
        self._endpoint, self._requests, self._model = endpoint, requests, model
        self.tokens = [[] for _ in requests]
        pool = ThreadPoolExecutor(len(requests))
        self._reads = [pool.submit(self._read, *each) for each in zip(requests, self.tokens, strict=True)]
        pool.shutdown(wait=False)

    def in_prefill(self):
        wait_until(lambda: self._endpoint.metric("num_requests_running") == len(self._requests))
        assert not all(self.tokens)
        return self

    def in_decode(self):
        wait_until(lambda: all(self.tokens) or any(read.done() and read.result() for read in self._reads), 300)
        assert all(len(got) < each.max_tokens for got, each in zip(self.tokens, self._requests, strict=True))
        return self

    def result(self):
        for read in self._reads:
            read.result()
        return self.tokens

    def _read(self, request, tokens):
        with stream_of(self._endpoint.client, request, secrets.token_hex(), self._model) as chunks:
            for chunk in chunks:
                tokens += getattr(chunk.choices[0], "token_ids", None) or []
        assert chunk.choices[0].finish_reason == "length"
        return True
