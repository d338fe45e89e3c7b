"""Mends the headers of a request in Serve's proxy, before Serve reads them."""

from starlette.types import ASGIApp, Receive, Scope, Send


class Utf8Headers:
    """HTTP allows any bytes in a header's value, but Serve answers with a 500 if one that it reads is not UTF-8."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "headers" in scope:
            scope["headers"] = [(name, value.decode(errors="replace").encode()) for name, value in scope["headers"]]
        await self._app(scope, receive, send)
