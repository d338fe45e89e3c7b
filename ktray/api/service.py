"""Turns a `Query` into the engine's requests."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ktray.api.answers import MAX_LOGPROBS, Answers, Choice
from ktray.api.body import too_large
from ktray.api.errors import ApiError, ContextError, blaming
from ktray.api.query import Constraint, Defaults, Prompt, Query, Tuning
from ktray.api.readers import LateStopReader, PlainReader, Reader, SetReader
from ktray.api.traffic import Traffic
from ktray.api.unique_items import sets_schema
from ktray.chat.calls.schemas import Schema
from ktray.chat.codec import Codec
from ktray.chat.conversation import Chat
from ktray.chat.errors import PromptTooLongError
from ktray.chat.grammars import ChatWithGrammar
from ktray.chat.prompt import offered_tools
from ktray.messages.generation import EngineClient, EngineLimits, Request, Sampling, Steering

MAX_CHOICES = 256  # of all prompts together
MAX_CHARACTERS = 8 << 20  # about two million tokens
_ALWAYS_COUNTED = 1 << 18  # tokens, however short the context is
# Samplers work in float32, where a smaller temperature or top_p may round to zero.
_GREEDY_BELOW = 1e-6
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}  # and their neutral values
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
    key_name: str  # of the API key that the request came with

    def tokens(self, prompt: Chat | str, add_bos: bool = True, constraint: Constraint | None = None) -> Sequence[int]:
        """Also beyond the context, since agents count to learn how much to drop. A constraint can change a chat."""
        _check_text([prompt])
        limit = max(_ALWAYS_COUNTED, 2 * self.limits.context_length)
        try:
            if isinstance(prompt, Chat):
                return self._encode_chat(prompt, constraint, limit).tokens
            with self._encoding("prompt", None):
                return self.codec.encode(prompt, add_bos, limit)
        except ContextError as error:
            raise too_large(f"the prompt has {error.count} tokens, and at most {limit} are counted") from None

    def spell(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.codec.spelling, tokens)).decode(errors="replace")

    def prepare(self, query: Query) -> Answers:
        if (count := len(query.prompts) * query.choices) > MAX_CHOICES:
            raise ApiError(f"the prompts times n make {count} answers, and the limit is {MAX_CHOICES}", "n")
        _check_text(query.prompts)
        self.check_tokens([*query.logit_bias], "logit_bias")
        self.check_tokens(query.stop_tokens, "stop_token_ids")
        self.check_tokens(query.allowed_tokens, "allowed_token_ids")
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
        sets = sets_schema(query.constraint.schema) if query.constraint else None
        for number, encoded in enumerate(self._encode_all(query)):
            limit = self.defaults.token_limit(query, self.limits.context_length - len(encoded.tokens))
            ends = () if query.ignore_eos and not encoded.steering.grammar else self.codec.end_tokens
            stop_tokens = frozenset((*ends, *query.stop_tokens))
            request = Request(
                tuple(encoded.tokens),
                max(1, limit),
                stop_tokens=stop_tokens,
                cache_salt=query.cache_salt,
                key_name=self.key_name,
                steering=_steered(encoded.steering, tuning, query, stop_tokens),
                logprobs=query.logprobs,
                prompt_logprobs=query.prompt_logprobs,
            )
            seeds = ((query.seed + _SEED_STEP * choice) % 2**64 for choice in range(query.choices))
            requests = (replace(request, sampling=_sampling(tuning, seed, self.limits.vocab_size)) for seed in seeds)
            yield [
                Choice(index, each, self._reader(encoded, query, sets), limit, query)
                for index, each in enumerate(requests, number * query.choices)
            ]

    def _encode_all(self, query: Query) -> Iterator[_Encoded]:
        limit, grammar = self.limits.context_length - 1, None  # one token is left for the answer
        for prompt in query.prompts:
            param = "messages" if isinstance(prompt, Chat) else "prompt"
            if isinstance(prompt, Chat):
                encoded = self._encode_chat(prompt, query.constraint, limit)
            else:
                with self._encoding(param, query.constraint):
                    tokens = self.codec.encode(prompt, query.add_bos, limit) if isinstance(prompt, str) else prompt
                    grammar = grammar or self._grammar(query.constraint)
                encoded = _Encoded(tokens, partial(PlainReader, self.codec, tokens), Steering(grammar=grammar))
            if not encoded.tokens:
                raise ApiError("the prompt has no tokens", param)
            if len(encoded.tokens) > limit:
                raise ContextError(len(encoded.tokens), self.limits.context_length, param)
            self.check_tokens(encoded.tokens, param)
            yield encoded

    def _encode_chat(self, chat: Chat, constraint: Constraint | None, limit: int) -> _Encoded:
        chat = _constrained(self.defaults.with_thinking(chat), constraint)
        with self._encoding("messages", constraint):
            prepared = self.codec.prepare_chat(chat, limit)
        steering = Steering(grammar=prepared.grammar)
        if prepared.in_reasoning and (prepared.grammar or chat.thinking_budget is not None):
            steering = replace(steering, in_reasoning=True, reasoning_budget=chat.thinking_budget)
        return _Encoded(prepared.tokens, partial(self.codec.chat_stream, prepared), steering)

    def _grammar(self, constraint: Constraint | None) -> str | None:
        if constraint is None:
            return None
        if constraint.grammar and self.codec.vocabulary:  # without one, the codec says what is missing
            return constraint.grammar
        with blaming(constraint.field, constraint.field):
            return self.codec.json_grammar(constraint.schema or {})

    @contextmanager
    def _encoding(self, param: str, constraint: Constraint | None) -> Iterator[None]:
        with blaming(param, constraint.field if constraint else param):
            try:
                yield
            except PromptTooLongError as error:
                raise ContextError(error.tokens, self.limits.context_length, param, error.exact) from None

    def _reader(self, encoded: _Encoded, query: Query, sets: Schema | None) -> Reader:
        reader: Reader
        with blaming("stop"):
            if query.min_tokens:
                reader = LateStopReader(encoded.reader(()), self.codec.stop_filter(query.stops), query.min_tokens)
            else:
                reader = encoded.reader(query.stops)
        return SetReader(reader, sets) if sets else reader


def _constrained(chat: Chat, constraint: Constraint | None) -> Chat:
    if not constraint or constraint.grammar is None:
        return replace(chat, schema=constraint.schema if constraint else None)
    if offered_tools(chat):
        message = f"{constraint.field} leaves the model no way to call a tool; leave out one of the two"
        raise ApiError(message, constraint.field)
    return ChatWithGrammar(**vars(chat), grammar=constraint.grammar)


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


def _steered(steering: Steering, tuning: Tuning, query: Query, stop_tokens: frozenset[int]) -> Steering:
    """What has no effect keeps its default, so that such a request is sampled as quickly as any plain one."""
    penalties = {name: getattr(tuning, name) for name in _PENALTIES}
    if query.penalty_window != 0 and penalties != _PENALTIES:
        steering = replace(steering, **penalties, penalty_window=query.penalty_window)
    ends = stop_tokens if query.allowed_tokens and steering.grammar else ()  # a finished grammar allows nothing else
    return replace(
        steering,
        logit_bias=tuple(query.logit_bias.items()),
        min_p=0.0 if _is_greedy(tuning) else tuning.min_p,
        min_tokens=query.min_tokens,
        bad_words=tuple(query.bad_words),
        allowed_tokens=(*query.allowed_tokens, *ends),
    )
