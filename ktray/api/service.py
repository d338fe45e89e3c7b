"""Turns a `Query` into the engine's requests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ktray.api.answers import MAX_LOGPROBS, Answers, Choice, Reader
from ktray.api.body import too_large
from ktray.api.errors import ApiError, ContextError
from ktray.api.query import Defaults, Prompt, Query, Tuning
from ktray.api.traffic import Traffic
from ktray.chat.codec import Codec
from ktray.chat.conversation import Chat, Content, Part
from ktray.chat.errors import TextError
from ktray.messages.generation import EngineClient, EngineLimits, Request, Sampling, Steering

MAX_CHOICES = 256  # of all prompts together
MAX_CHARACTERS = 8 << 20  # about two million tokens, whose encoding takes seconds and a gigabyte
# Samplers work in float32, where a smaller temperature or top_p may round to zero.
_GREEDY_BELOW = 1e-6
_SEED_STEP = 0xD1342543DE82EF95  # between choices; large, so that neighbouring seeds share none


@dataclass(frozen=True)
class _Encoded:
    tokens: Sequence[int]
    reader: Callable[[Sequence[str]], Reader]  # for stop strings
    steering: Steering


@dataclass(frozen=True)
class Service:
    """Made for each request, since a restarted engine plans afresh. Its methods can take seconds: use a thread."""

    engine: EngineClient
    codec: Codec
    model_name: str
    defaults: Defaults
    traffic: Traffic
    limits: EngineLimits

    def tokens(self, prompt: Chat | str, add_bos: bool = True) -> Sequence[int]:
        _check_text([prompt])
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt).tokens
        with blaming("prompt"):
            return self.codec.encode(prompt, add_bos=add_bos)

    def spell(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.codec.spelling, tokens)).decode(errors="replace")

    def prepare(self, query: Query) -> Answers:
        if (count := len(query.prompts) * query.choices) > MAX_CHOICES:
            raise ApiError(f"the prompts times n make {count} answers, and the limit is {MAX_CHOICES}", "n")
        _check_text(query.prompts)
        self.check_tokens([*query.logit_bias], "logit_bias")
        answers = Answers(self.engine, self.traffic, [*self._choices(query)])
        entries = answers.usage.prompt * query.choices * (1 + (query.prompt_logprobs or 0))
        if query.prompt_logprobs is not None and entries > MAX_LOGPROBS:
            message = f"the prompts would get {entries:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}"
            raise ApiError(message, "logprobs")
        return answers

    def check_tokens(self, tokens: Sequence[int], param: str) -> None:
        size = self.limits.vocab_size
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise ApiError(f"token id {token} is outside the vocabulary, 0 to {size - 1}", param)

    def _choices(self, query: Query) -> Iterator[list[Choice]]:
        tuning = replace(self.defaults.tuning, **query.tuning)
        for number, prompt in enumerate(query.prompts):
            encoded = self._encode_chat(prompt) if isinstance(prompt, Chat) else self._encode_text(prompt, query)
            room = self._room(encoded.tokens, "messages" if isinstance(prompt, Chat) else "prompt")
            limit, steering = self.defaults.token_limit(query, room), _steered(encoded.steering, tuning, query)
            request = Request(
                tuple(encoded.tokens),
                max(1, limit),
                stop_tokens=frozenset() if query.ignore_eos and not steering.grammar else self.codec.end_tokens,
                cache_salt=query.cache_salt,
                steering=steering,
                logprobs=query.logprobs,
                prompt_logprobs=query.prompt_logprobs,
            )
            seeds = ((query.seed + _SEED_STEP * choice) % 2**64 for choice in range(query.choices))
            requests = (replace(request, sampling=_sampling(tuning, seed, self.limits.vocab_size)) for seed in seeds)
            with blaming("stop"):
                numbered = enumerate(requests, number * query.choices)
                choices = [Choice(index, each, encoded.reader(query.stops), limit) for index, each in numbered]
            yield choices

    def _encode_chat(self, chat: Chat) -> _Encoded:
        chat = self.defaults.with_thinking(chat)
        with blaming("messages"):
            prepared = self.codec.prepare_chat(chat)
        steering = Steering(grammar=prepared.grammar)
        if prepared.in_reasoning and (prepared.grammar or chat.thinking_budget is not None):
            steering = replace(steering, in_reasoning=True, reasoning_budget=chat.thinking_budget)
        return _Encoded(prepared.tokens, partial(self.codec.chat_stream, prepared), steering)

    def _encode_text(self, prompt: str | Sequence[int], query: Query) -> _Encoded:
        with blaming("prompt"):
            tokens = self.codec.encode(prompt) if isinstance(prompt, str) else prompt
            grammar = None if query.schema is None else self.codec.json_grammar(query.schema)
        return _Encoded(tokens, partial(_PlainReader, self.codec, tokens), Steering(grammar=grammar))

    def _room(self, tokens: Sequence[int], param: str) -> int:
        if not tokens:
            raise ApiError("the prompt has no tokens", param)
        if len(tokens) >= self.limits.context_length:
            raise ContextError(len(tokens), self.limits.context_length, param)
        self.check_tokens(tokens, param)
        return self.limits.context_length - len(tokens)


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """For what the model cannot do with a field."""
    try:
        yield
    except TextError as error:
        named = {"tools": "tools", "schema": "response_format"}.get(error.field or "", param)
        raise ApiError(str(error), named) from None


class _PlainReader:
    def __init__(self, codec: Codec, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._text = codec.text_stream(stops, prompt)

    @property
    def stopped(self) -> str | None:
        return self._text.stopped

    def push(self, token: int) -> list[Part]:
        return [Content(text)] if (text := self._text.push(token)) else []

    def finish(self, cut_short: bool) -> list[Part]:
        return [Content(text)] if (text := self._text.finish()) else []


def _check_text(prompts: Sequence[Prompt]) -> None:
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    for message in (message for prompt in prompts if isinstance(prompt, Chat) for message in prompt.messages):
        texts += [message.content, message.reasoning, message.name]
        texts += [text for call in message.tool_calls for text in (call.name, call.arguments)]
    if (size := sum(map(len, texts))) > MAX_CHARACTERS:
        raise too_large(f"the prompt has {size:,} characters, and the limit is {MAX_CHARACTERS:,}")


def _is_greedy(tuning: Tuning) -> bool:
    return min(tuning.temperature, tuning.top_p) < _GREEDY_BELOW


def _sampling(tuning: Tuning, seed: int, vocab_size: int) -> Sampling:
    """The same distribution, in numbers that every sampler can hold."""
    if _is_greedy(tuning):
        return Sampling(seed=seed)
    return Sampling(tuning.temperature, tuning.top_k if 0 < tuning.top_k < vocab_size else 0, tuning.top_p, seed)


def _steered(steering: Steering, tuning: Tuning, query: Query) -> Steering:
    return replace(
        steering,
        logit_bias=tuple(query.logit_bias.items()),
        repetition_penalty=tuning.repetition_penalty,
        presence_penalty=tuning.presence_penalty,
        frequency_penalty=tuning.frequency_penalty,
        min_p=0.0 if _is_greedy(tuning) else tuning.min_p,
    )
