"""Lets a burst of requests through Serve's proxy a few at a time, so that probes and running streams can pass it.

Each request, each disconnect and each MiB of a body costs the proxy and the router some milliseconds, and both work in
order. Hundreds at once would put seconds of work before the next /health and before every stream's next token.
"""

import asyncio

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_AT_ONCE = 8
_BYTES_PER_TURN = 1 << 20
_PATIENCE_SECONDS = 1  # for a router that does not answer at all
_PROBE_PATH = "/health/live"


class PaceBursts:
    """After every few POSTs that are still open, the next waits until the router has answered a probe behind them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._turn = app, asyncio.Lock()
        self._unconfirmed: set[object] = set()  # which the router may not have come to yet
        self._probes: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        arrival, unpaced_bytes = object(), 0

        async def receive_in_turn() -> Message:
            nonlocal unpaced_bytes
            message = await receive()
            unpaced_bytes += len(message.get("body", b""))
            if message["type"] == "http.disconnect" or unpaced_bytes >= _BYTES_PER_TURN:
                unpaced_bytes = 0
                await self._wait_for_turn(scope, object())  # only a probe shows that the router has dealt with it
            return message

        try:
            await self._wait_for_turn(scope, arrival)
            await self._app(scope, receive_in_turn, send)
        finally:
            self._unconfirmed.discard(arrival)

    async def _wait_for_turn(self, scope: Scope, event: object) -> None:
        async with self._turn:
            if len(self._unconfirmed) >= _AT_ONCE:
                self._probes.add(probe := asyncio.create_task(self._probe(scope)))
                probe.add_done_callback(self._probes.remove)
                await asyncio.wait([probe], timeout=_PATIENCE_SECONDS)
                self._unconfirmed.clear()
            self._unconfirmed.add(event)

    async def _probe(self, scope: Scope) -> None:
        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request"})

        async def discard(_: Message) -> None:
            pass

        own = {"method": "GET", "path": _PROBE_PATH, "raw_path": _PROBE_PATH.encode(), "query_string": b""}
        await self._app({**scope, **own, "headers": [(b"host", b"localhost")]}, inbox.get, discard)
