"""The one event stream that every protocol translates from."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from ktray.api.query import Query
from ktray.api.readers import Reader
from ktray.api.traffic import Traffic
from ktray.api.whole_calls import AnswerPart, Call, ScoredToken, WholeCalls
from ktray.chat.conversation import Content, Part, Thought
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineClient, Logprobs, Output, Request

Finish = Literal["stop", "length", "tool_calls"]
MAX_LOGPROBS = 2_000_000  # held at once: for the prompts, and for answers that are not streamed


@dataclass(frozen=True)
class Usage:
    prompt: int = 0
    cached: int = 0  # of the prompt
    completion: int = 0
    reasoning: int = 0  # of the completion
    first_token_at: int = 0  # by `time.monotonic_ns`


@dataclass(frozen=True)
class Delta:
    """What one engine output adds to one choice. Only its last has a `finish`."""

    index: int = 0
    parts: Sequence[AnswerPart] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    finish: Finish | None = None
    stop_string: str | None = None
    # The parts again, unmerged. With log-probabilities, each token stands before the parts that it brought.
    by_token: Sequence[AnswerPart | ScoredToken] = ()


class Choice:
    def __init__(self, index: int, request: Request, reader: Reader, max_tokens: int, query: Query) -> None:
        """`max_tokens` may be 0, although the engine always generates one."""
        self.request, self.usage = request, Usage(len(request.prompt))
        self._index, self._reader, self._max_tokens = index, reader, max_tokens
        self._keeps_stop, self._shows_reasoning = query.keeps_stop, query.shows_reasoning
        self._calls = WholeCalls()

    def read(self, output: Output) -> Delta:
        reader, usage = self._reader, self.usage
        tokens, reasoning = output.tokens[: self._max_tokens], usage.reasoning
        finish: Finish | None = output.finish_reason if self._max_tokens else "length"
        parts: list[Part | ScoredToken] = []
        for count, token in enumerate(tokens[:-1] if finish == "stop" and not self._keeps_stop else tokens, 1):
            if output.logprobs:
                parts.append(ScoredToken(token, output.logprobs[count - 1]))
            parts += (new := reader.push(token))
            if new and isinstance(new[0], Thought):
                reasoning = usage.completion + count
            if reader.stopped:
                tokens, finish = tokens[:count], "stop"
                break
        if finish:
            parts += reader.finish(cut_short=finish == "length")
            finish = "stop" if reader.stopped else finish
            if reader.stopped and self._keeps_stop:
                parts.append(Content(reader.stopped))
        if not self._shows_reasoning:
            parts = [part for part in parts if not isinstance(part, Thought)]
        ready = self._calls.push(parts, last=bool(finish))
        if finish == "stop" and self._calls.has_called:
            finish = "tool_calls"
        began = usage.first_token_at or time.monotonic_ns()
        self.usage = Usage(usage.prompt, output.cached_tokens, usage.completion + len(tokens), reasoning, began)
        logprobs, merged = output.logprobs[: len(tokens)], _merged(ready)
        return Delta(self._index, merged, tokens, logprobs, output.prompt_logprobs, finish, reader.stopped, ready)


def _merged(parts: list[AnswerPart | ScoredToken]) -> list[AnswerPart]:
    """So that an output of several tokens is not as many events."""
    merged: list[AnswerPart] = []
    for kind, group in groupby((part for part in parts if not isinstance(part, ScoredToken)), type):
        run = [*group]
        merged += run if kind is Call else [replace(run[0], text="".join(part.text for part in run))]
    return merged


class Answers:
    """The choices of one request, which the engine generates side by side."""

    def __init__(self, engine: EngineClient, traffic: Traffic, by_prompt: Sequence[Sequence[Choice]]) -> None:
        self._engine, self._traffic, self._by_prompt = engine, traffic, by_prompt
        self.choices = [choice for choices in by_prompt for choice in choices]
        self.unfinished = len(self.choices)
        self.finishes: set[Finish] = set()
        self._ready: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(self.choices))
        self._in_engine = asyncio.Semaphore(traffic.choices_at_once)

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, and as cached only where none of its choices computed it."""
        return Usage(
            sum(choices[0].usage.prompt for choices in self._by_prompt),
            sum(min(choice.usage.cached for choice in choices) for choices in self._by_prompt),
            sum(choice.usage.completion for choice in self.choices),
            sum(choice.usage.reasoning for choice in self.choices),
            self.choices[0].usage.first_token_at,
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leaving cancels what is unfinished."""
        with self._traffic.places(len(self.choices)):
            tasks = [asyncio.create_task(self._follow(choice)) for choice in self.choices]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                if (usage := self.usage).completion:
                    self._traffic.count(usage.prompt, usage.cached, usage.completion)

    async def next(self) -> Delta:
        """Safe to cancel."""
        delta = await self._ready.get()
        if isinstance(delta, Exception):
            raise delta
        self.unfinished -= delta.finish is not None
        return delta

    async def _follow(self, choice: Choice) -> None:
        try:
            async with self._in_engine, aclosing(self._engine.generate(choice.request)) as outputs:
                async for output in outputs:
                    if (delta := choice.read(output)).finish:
                        self.finishes.add(delta.finish)
                        break
                    await self._ready.put(delta)
                else:
                    raise UnavailableError("the engine ended the answer before it was finished")
            # The engine is released first, so that it does not generate on while a slow client reads.
            await self._ready.put(delta)
        except Exception as error:
            await self._ready.put(error)


def joined(deltas: Iterable[Delta]) -> list[Delta]:
    """One for each choice, in their order."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [
        replace(
            own[-1],
            parts=[part for delta in own for part in delta.parts],
            tokens=[token for delta in own for token in delta.tokens],
            logprobs=[each for delta in own for each in delta.logprobs],
            by_token=[each for delta in own for each in delta.by_token],
            prompt_logprobs=own[0].prompt_logprobs,
        )
        for _, own in sorted(by_choice.items())
    ]
