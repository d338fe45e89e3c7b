"""What passes between the router and the engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from prometheus_client import Metric

from ktray.messages.pages import CacheStats

FinishReason = Literal["stop", "length"]
MOST_LOGPROBS = 20  # of other tokens at one position


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    seed: int = 0  # 0 to 2**64 - 1


@dataclass(frozen=True)
class Steering:
    """What changes a request's logits before `Sampling` draws from them. The defaults change nothing."""

    logit_bias: tuple[tuple[int, float], ...] = ()  # by token
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the answer
    presence_penalty: float = 0.0  # these two count the answer alone
    frequency_penalty: float = 0.0
    min_p: float = 0.0  # of the likeliest token's probability, after temperature
    grammar: str | None = None  # for llguidance. It holds once reasoning has ended
    in_reasoning: bool = False  # the prompt ends inside a think block
    reasoning_budget: int | None = None  # after so many tokens, that block is closed for the model
    penalty_window: int | None = None  # the three penalties count only so many of the latest tokens, at least one
    min_tokens: int = 0  # stop tokens are ruled out until the answer has so many, unless nothing else is left
    bad_words: tuple[str, ...] = ()  # that the answer never holds
    allowed_tokens: tuple[int, ...] = ()  # if there are any, all others are ruled out


@dataclass(frozen=True)
class Request:
    """`prompt` is not empty, `max_tokens` is at least 1, and together they fit the context."""

    prompt: tuple[int, ...]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_tokens: frozenset[int] = frozenset()
    cache_salt: str = ""  # requests share cached prefixes only if it is the same
    steering: Steering = Steering()
    # How many of the likeliest tokens to report beside each token's own log-probability. None reports nothing.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    answered: tuple[int, ...] = ()  # by a replica that is gone. They count towards `max_tokens`, and are not sent again
    key_name: str = ""  # of the API key. Each name has a prefix cache of its own, whatever the salt


@dataclass(frozen=True)
class Logprobs:
    """At one position, from the model's own logits, before steering and temperature."""

    chosen: float
    likeliest: tuple[tuple[int, float], ...] = ()  # best first


@dataclass(frozen=True)
class Output:
    """The tokens since the previous output. After "stop", the last one is the stop token."""

    tokens: tuple[int, ...]
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # of the prompt, which were never computed for this request
    logprobs: tuple[Logprobs, ...] = ()  # one for each of `tokens`, if asked for
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in the first output: for each token of the prompt but its first


@dataclass(frozen=True)
class EngineLimits:
    context_length: int
    vocab_size: int


@dataclass(frozen=True)
class Health:
    """Of one model. While it recovers, requests are taken and wait."""

    status: Literal["ok", "recovering", "loading", "failed"]
    replicas: int = 0  # that take requests
    cause: str | None = None  # what failed, or what loading waits for
    progress: dict[str, float] = field(default_factory=dict)  # of a replica that is loading, from 0 to 1 by task


class EngineClient(Protocol):
    """The engine as the HTTP layer sees it. If it cannot serve, methods raise `UnavailableError`."""

    def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Only the last output has a finish reason. Closing the generator cancels the request."""

    async def limits(self) -> EngineLimits: ...

    async def health(self) -> Health:
        """Raises nothing, and answers within seconds."""

    async def metrics(self) -> list[Metric]:
        """Likewise. Each replica has families of its own, whose samples have the labels `model_name` and `engine`."""

    async def stats(self) -> dict[str, Any]:
        """`EngineStats`, as JSON."""


@dataclass(frozen=True)
class EngineStats:
    """Counters since start-up, then the present state. A decode step has one new token per sequence."""

    decode_steps: int
    decode_tokens: int
    decode_stage_seconds: float  # in the model's kernels, on all stages, waits for experts included
    decode_expert_seconds: float  # of those, computing on the slowest expert shard
    decode_exchange_seconds: float  # and passing activations to the shards and back
    decode_expert_layers: int  # MoE layers run whose experts are in host memory
    # The distinct experts that those layers used, by who served them.
    decode_experts_read: int  # the shards
    decode_experts_uploaded: int  # a GPU, reading host memory
    decode_experts_cached: int  # a GPU, from its cache
    preemptions: int
    running: int
    waiting: int
    free_pages: int  # cached ones that no request holds included
    total_pages: int
    cache: CacheStats
    device: str  # "cpu", or the GPU's name
    gpu_bytes: int  # held by all stages, CUDA contexts included
    experts: int  # routed experts per layer
    experts_per_token: int
