"""The HTTP layer has checked a request, but a stage would crash or read outside its tensors if any caller had not."""

import math
from collections.abc import Collection

from ktray.messages.generation import MOST_LOGPROBS, Request, Sampling, Steering

_HOTTEST = 1e30  # the samplers compute in float32


def check_request(request: Request, context_length: int, vocab_size: int) -> None:
    prompt = request.prompt
    if not prompt or not 1 <= request.max_tokens <= context_length - len(prompt):
        raise ValueError(f"a prompt of {len(prompt)} tokens and {request.max_tokens} more do not fit the context")
    if len(request.answered) >= request.max_tokens:
        raise ValueError(f"all {request.max_tokens} tokens have been answered already")
    _check_tokens(prompt + request.answered, vocab_size)
    _check_sampling(request.sampling)
    _check_steering(request.steering, vocab_size)
    if any(count not in (None, *range(MOST_LOGPROBS + 1)) for count in (request.logprobs, request.prompt_logprobs)):
        raise ValueError(f"log-probabilities come with 0 to {MOST_LOGPROBS} alternatives")
    if request.steering.grammar is not None and not request.stop_tokens:
        raise ValueError("a grammar needs stop tokens to end with")


def _check_tokens(tokens: Collection[int], vocab_size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise ValueError(f"token ids must be below {vocab_size}")


def _check_sampling(sampling: Sampling) -> None:
    if not (0 <= sampling.temperature <= _HOTTEST and sampling.top_k >= 0 and 0 <= sampling.top_p <= 1):
        raise ValueError(f"temperature, top_k or top_p is out of range in {sampling}")
    if not 0 <= sampling.seed < 2**64:
        raise ValueError("a seed must be from 0 to 2**64 - 1")


def _check_steering(steering: Steering, vocab_size: int) -> None:
    bias = dict(steering.logit_bias)
    _check_tokens(bias, vocab_size)
    penalties = steering.repetition_penalty, steering.presence_penalty, steering.frequency_penalty
    if not all(map(math.isfinite, (*penalties, *bias.values()))) or steering.repetition_penalty <= 0:
        raise ValueError("biases and penalties must be finite, and the repetition penalty above 0")
    if not 0 <= steering.min_p <= 1:
        raise ValueError("min_p must be from 0 to 1")
    if (steering.reasoning_budget or 0) < 0:
        raise ValueError("a reasoning budget cannot be negative")
    if steering.penalty_window is not None and steering.penalty_window < 1:
        raise ValueError("the penalties' window needs at least one token")
    _check_tokens(steering.allowed_tokens, vocab_size)
    if "" in steering.bad_words:
        raise ValueError("a bad word cannot be empty")
    try:
        "".join((steering.grammar or "", *steering.bad_words)).encode()
    except UnicodeEncodeError:
        raise ValueError("a grammar and bad words must be valid Unicode") from None
