"""One replica's Prometheus metrics. Where vLLM has the same, so is the name."""

import time
from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from ktray.messages.step import StepResult
from ktray.scheduler.sequence import Sequence

_TOKEN_SECONDS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 30, 120)
_WAIT_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560)


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._model_name, self._registry = model_name, CollectorRegistry()

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"ktray:{name}_seconds", meaning, buckets=buckets, registry=self._registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"ktray:{name}", meaning, labels, registry=self._registry)

        self._first_token = histogram("time_to_first_token", "From arrival, the queue included.", _WAIT_SECONDS)
        self._next_token = histogram("inter_token_latency", "Between two tokens of a request.", _TOKEN_SECONDS)
        self._latency = histogram("e2e_request_latency", "From arrival to the last token.", _WAIT_SECONDS)
        self.recovery = histogram("recovery", "From noticing a failure to running again.", _WAIT_SECONDS)
        self._queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Prompt tokens found there.")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._generated = counter("generation_tokens", "Tokens generated.")
        self._finished = counter("request_success", "Requests that the engine finished.", "finished_reason")
        self.preemptions = counter("num_preemptions", "Times that a request lost its pages to another.")
        self._stage_seconds = counter("stage_seconds", "Time in steps, waits for experts included.", "stage")
        self.shard_seconds = counter("shard_seconds", "Time that an expert shard computed.", "shard")
        self.shard_bytes = counter("expert_read_bytes", "Expert weights that it read, by their mean size.", "shard")
        self.restarts = counter("actor_restarts", "Actors that were replaced.", "actor")
        for reason in ("stop", "length"):
            self._finished.labels(reason)
        self._stages: list[Any] = []

    def gauge(self, name: str, meaning: str, value: Callable[[], float]) -> None:
        Gauge(f"ktray:{name}", meaning, registry=self._registry).set_function(value)

    def count_step(self, result: StepResult) -> None:
        seconds = result.stage_seconds or (result.cost.seconds,)
        self._stages = self._stages or [self._stage_seconds.labels(stage) for stage in range(len(seconds))]
        for stage, spent in zip(self._stages, seconds, strict=True):
            stage.inc(spent)

    def count_token(self, sequence: Sequence) -> None:
        now, prompt = time.monotonic(), len(sequence.request.prompt)
        if len(sequence.tokens) == prompt + 1:
            self._first_token.observe(now - sequence.arrived_at)
            self._prompt_tokens.inc(prompt)
            self._queries.inc(prompt)
            self._hits.inc(sequence.cached_tokens)
        else:
            self._next_token.observe(now - sequence.last_token_at)
        sequence.last_token_at = now
        self._generated.inc()
        if sequence.finish_reason:
            self._finished.labels(sequence.finish_reason).inc()
            self._latency.observe(now - sequence.arrived_at)

    def collect(self, engine: int) -> list[Metric]:
        labels = {"model_name": self._model_name, "engine": str(engine)}
        families = [*self._registry.collect()]
        for family in families:
            kept = (sample for sample in family.samples if not sample.name.endswith("_created"))
            family.samples = [sample._replace(labels=labels | sample.labels) for sample in kept]
        return families
