"""Lets the requests that are under way finish, and takes no new work."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.types import ASGIApp, Receive, Scope, Send

from ktray.api.errors import ApiError
from ktray.api.refusal import refusal


def draining_error() -> ApiError:
    message = "the server is shutting down or being replaced, and only finishes the requests that it has; retry shortly"
    return ApiError(message, code="server_draining", status=503)


class Gate:
    """For one event loop."""

    def __init__(self) -> None:
        self.is_closed, self._inside, self._emptied = False, 0, asyncio.Event()

    @contextmanager
    def passed(self) -> Iterator[None]:
        self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            if self.is_closed and not self._inside:
                self._emptied.set()

    async def close(self) -> None:
        """Returns when all that passed have left."""
        self.is_closed = True
        if self._inside:
            await self._emptied.wait()


class Admit:
    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app, self._gate = app, gate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._gate.is_closed:
            with self._gate.passed():
                await self._app(scope, receive, send)
        elif scope.get("method") == "POST":
            await refusal(scope, draining_error())(scope, receive, send)
        else:  # probes and scrapes go on, and cannot prolong the wait
            await self._app(scope, receive, send)
