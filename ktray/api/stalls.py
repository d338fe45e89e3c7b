"""Drops a client that has stopped reading.

This belongs in Serve's proxy. The router never has to wait to send, so the rest of the answer would pile up in between.
"""

import asyncio

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktray.api.bursts import PaceBursts
from ktray.api.headers import Utf8Headers


def proxy_middleware() -> list[Middleware]:
    """All that runs in Serve's proxy. Users name this function in RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH."""
    return [Middleware(Utf8Headers), Middleware(PaceBursts), Middleware(DropStalled)]


class DropStalled:
    """To the application, a client that takes nothing for so long has disconnected."""

    def __init__(self, app: ASGIApp, seconds: float = 60) -> None:
        self._app, self._seconds = app, seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        stalled = asyncio.get_running_loop().create_future()

        async def send_in_time(message: Message) -> None:
            if not stalled.done():
                try:
                    async with asyncio.timeout(self._seconds):
                        await send(message)
                except TimeoutError:
                    stalled.set_result(None)

        async def receive_until_stalled() -> Message:
            arrival = asyncio.ensure_future(receive())
            try:
                await asyncio.wait([arrival, stalled], return_when=asyncio.FIRST_COMPLETED)
                return arrival.result() if arrival.done() else {"type": "http.disconnect"}
            finally:
                arrival.cancel()

        await self._app(scope, receive_until_stalled, send_in_time)
