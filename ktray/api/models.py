"""The models of one endpoint, and how a request's `model` chooses among them."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import Metric

from ktray.api.errors import ApiError, quoted
from ktray.api.query import Defaults
from ktray.api.service import Service
from ktray.api.traffic import Traffic
from ktray.chat.codec import Codec
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineClient
from ktray.settings import Settings

SURVEY_SECONDS = 5.0  # that one engine may hold up an answer about all of them
_LATEST = ":latest"  # a tag that Ollama's clients add and drop freely

T = TypeVar("T")


@dataclass(frozen=True)
class ServedModel:
    engine: EngineClient
    codec: Codec
    settings: Settings


class Model:
    """Each has a queue of its own, so that none waits for another."""

    def __init__(self, served: ServedModel) -> None:
        settings = served.settings
        self.name, self.engine, self.codec = settings.served_name, served.engine, served.codec
        self.traffic = Traffic(settings.most_replicas * settings.max_batch_size, settings.max_queue)
        self._defaults = Defaults.of(settings, served.codec.sampling_defaults)

    async def open_service(self, key_name: str) -> Service:
        limits = await self.engine.limits()
        return Service(self.engine, self.codec, self.name, self._defaults, self.traffic, limits, key_name)

    async def context_length(self) -> int | None:
        """Only an engine that is up knows it, since it follows from the plan."""
        limits = await _if_available(self.engine.limits())
        return limits.context_length if limits else None

    async def metrics(self) -> list[Metric]:
        return await _if_available(self.engine.metrics()) or []


async def _if_available(answer: Awaitable[T]) -> T | None:
    try:
        return await asyncio.wait_for(answer, SURVEY_SECONDS)
    except (UnavailableError, TimeoutError):
        return None


class Models:
    def __init__(self, served: Sequence[ServedModel]) -> None:
        self._all = [*map(Model, served)]
        self._by_name = {model.name: model for model in self._all}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._all)

    def find(self, name: str) -> Model:
        """No name means the first. An only model answers to any, since many clients have one built in."""
        if not name or len(self._all) == 1:
            return self._all[0]
        for spelling in (name, name.removesuffix(_LATEST), name + _LATEST):
            if spelling in self._by_name:
                return self._by_name[spelling]
        message = f"model {quoted(name)} not found; this server has {', '.join(map(repr, self._by_name))}"
        raise ApiError(message, "model", "model_not_found", 404)

    async def context_lengths(self) -> dict[str, int | None]:
        lengths = await asyncio.gather(*(model.context_length() for model in self))
        return dict(zip(self._by_name, lengths, strict=True))
