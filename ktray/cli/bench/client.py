"""The two things that a benchmark asks of a server: its counters, and tokens with their times of arrival."""

import ipaddress
import json
import os
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from ktray.api.access import KEY_VARIABLE
from ktray.api.query import Tuning
from ktray.errors import KtrayError

Stats = dict[str, Any]  # `EngineStats`, with `vocab_size`, `context_length`, `rates` and `work`


@dataclass(frozen=True)
class Chunk:
    time: float  # by `time.perf_counter`
    tokens: list[int]


class Client:
    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url, self._session = url, session

    async def stats(self) -> Stats:
        return await self._get("/stats", "work")

    async def model_name(self) -> str:
        return (await self._get("/v1/models", "data"))["data"][0]["id"]

    async def generate(self, prompt: list[int], tokens: int) -> AsyncIterator[Chunk]:
        """Samples at temperature 1: decoded greedily, a model may repeat a token and so reuse its experts."""
        body = {
            "prompt": prompt,
            "max_tokens": tokens,
            **asdict(Tuning()),  # not the server's defaults
            "seed": random.getrandbits(63),
            "stream": True,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        received = 0
        async with self._request("POST", "/v1/completions", json=body) as response:
            async for line in response.content:
                now = time.perf_counter()
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise KtrayError(f"{self._url} failed while generating: {event['error']['message']}")
                if new := event["choices"][0]["token_ids"]:
                    received += len(new)
                    yield Chunk(now, new)
        if received != tokens:
            raise KtrayError(f"{self._url} sent {received} tokens where {tokens} were asked for")

    async def _get(self, path: str, expected_key: str) -> dict[str, Any]:
        async with self._request("GET", path, timeout=aiohttp.ClientTimeout(total=60)) as response:
            match _parse(await response.read()):
                case dict(answer) if expected_key in answer:
                    return answer
        raise KtrayError(f"{self._url}{path} does not answer as this version of ktray does")

    @asynccontextmanager
    async def _request(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, self._url + path, **options) as response:
                if response.status != 200:
                    reason = await _reason(response)
                    raise KtrayError(f"{self._url}{path} answered with status {response.status}: {reason}")
                yield response
        except aiohttp.ClientConnectorError as error:
            raise KtrayError(f"cannot reach {self._url} ({error.strerror}); is the server running?") from None
        except aiohttp.InvalidURL:
            raise KtrayError(f"{self._url} is not a valid URL") from None
        except TimeoutError:
            raise KtrayError(f"{self._url}{path} did not answer in time") from None
        except aiohttp.ClientError as error:
            raise KtrayError(f"the request to {self._url}{path} failed: {error}") from None


@asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    """`url` may end in /v1, as OpenAI's clients take it."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),  # a long prefill takes minutes
        headers={"x-api-key": key} if (key := os.environ.get(KEY_VARIABLE, "").strip()) else None,
        trust_env=not _is_loopback(url),  # whether proxy variables apply
    ) as session:
        yield Client(url.rstrip("/").removesuffix("/v1"), session)


def _is_loopback(url: str) -> bool:
    host = None
    try:
        host = urlsplit(url).hostname
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


async def _reason(response: aiohttp.ClientResponse) -> str | None:
    match _parse(await response.read()):
        case {"error": {"message": str(message)}}:
            return message
    return response.reason


def _parse(body: bytes) -> Any:
    try:
        return json.loads(body)
    except ValueError:
        return None
