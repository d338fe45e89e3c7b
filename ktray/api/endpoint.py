"""Carries one generation over HTTP, for any protocol, until it ends or the client leaves."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from ktray.api.body import read_body
from ktray.api.errors import ApiError
from ktray.api.service import Delta, Query, Service

logger = logging.getLogger(__name__)


class Reply(Protocol):
    """How a protocol words the answer to one request."""

    streamed: bool
    stream_media_type: str

    def whole(self, answer: Delta) -> dict[str, Any]:
        """The unstreamed answer, from all deltas joined into one."""

    def chunk(self, delta: Delta) -> bytes:
        """Everything to stream for this delta, which may be nothing."""

    def failure(self, error: ApiError) -> bytes:
        """The end of a stream that has failed."""


# From a request body and the served model's name. Raises `ApiError`.
Translate = Callable[[bytes, str], tuple[Query, Reply]]


def generation_endpoint(service: Service, translate: Translate) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        body = await read_body(request)
        limits = await service.limits()

        def prepare() -> Response:
            query, reply = translate(body, service.model_name)
            return _Generation(service.prepare(query, limits), reply)

        return await asyncio.to_thread(prepare)

    return endpoint


class _Generation(Response):
    """Watches for a disconnect all along; Starlette may notice one only when it next has to send."""

    def __init__(self, deltas: AsyncGenerator[Delta, None], reply: Reply) -> None:
        super().__init__()
        self._deltas, self._reply = deltas, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(job) for job in (self._answer(scope, receive, send), _disconnect(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            if self._reply.streamed:
                await self._stream(send)
            else:
                await JSONResponse(self._reply.whole(await self._join()))(scope, receive, send)

    async def _join(self) -> Delta:
        deltas = [delta async for delta in self._deltas]
        tokens = [token for delta in deltas for token in delta.tokens]
        return replace(deltas[-1], text="".join(delta.text for delta in deltas), tokens=tokens)

    async def _stream(self, send: Send) -> None:
        # The headers wait for the first output, so that a request that never starts gets an error status.
        delta = await anext(self._deltas)
        headers = [(b"content-type", self._reply.stream_media_type.encode()), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while delta.finish_reason is None:
            if chunk := self._reply.chunk(delta):
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            try:
                delta = await anext(self._deltas)
            except Exception as error:
                failure = ApiError.of(error)
                if failure.status == 500:
                    logger.exception("a stream failed")
                await send({"type": "http.response.body", "body": self._reply.failure(failure)})
                return
        await send({"type": "http.response.body", "body": self._reply.chunk(delta)})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
