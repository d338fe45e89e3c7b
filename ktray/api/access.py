"""The API key."""

import hashlib
import hmac
import os
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktray.api.errors import ApiError
from ktray.errors import KtrayError

KEY_VARIABLE = "KTRAY_API_KEY"


@dataclass(frozen=True)
class ApiKey:
    """Only its digest is kept, so the key itself reaches no other process."""

    digest: bytes = field(repr=False)

    @classmethod
    def find(cls, given: str | None, file: str | None) -> "ApiKey | None":
        """An empty one is an error, since it most often comes from a secret that was never filled in."""
        if given is not None:
            source, key = "--api-key", given
        elif file:
            try:
                source, key = f"--api-key-file {file}", Path(file).expanduser().read_text(errors="replace")
            except OSError as error:
                raise KtrayError(f"cannot read --api-key-file {file}: {error.strerror}") from None
        elif KEY_VARIABLE in os.environ:
            source, key = KEY_VARIABLE, os.environ[KEY_VARIABLE]
        else:
            return None
        if not (key := key.strip()) or not (key.isascii() and key.isprintable()):
            raise KtrayError(f"{source} must hold a key of one line, in printable ASCII")
        return cls(_digest(key))

    def opens(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(_digest(each.strip()), self.digest) for each in offered)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"


class RequireKey:
    def __init__(
        self, app: ASGIApp, key: ApiKey, public: Container[str], refuse: Callable[[Scope, ApiError], Response]
    ) -> None:
        self._app, self._key, self._public, self._refuse = app, key, public, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in self._public or self._key.opens(Headers(scope=scope)):
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        await self._refuse(scope, ApiError(message, code="invalid_api_key", status=401))(scope, receive, send)
