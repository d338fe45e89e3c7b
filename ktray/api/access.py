"""API keys."""

import hashlib
import hmac
import os
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ktray.api.errors import ApiError
from ktray.api.key_file import checked_key, read_key_file

KEY_VARIABLE = "KTRAY_API_KEY"


@dataclass(frozen=True)
class ApiKey:
    """The server's key, or its several named keys. Only digests are kept, so no key reaches another process."""

    names: tuple[tuple[bytes, str], ...] = field(repr=False)  # each key's digest, and its name or ""

    @classmethod
    def find(cls, given: str | None, file: str | None) -> "ApiKey | None":
        if given is not None:
            names = {checked_key(given, "--api-key"): ""}
        elif file:
            names = read_key_file(file)
        elif KEY_VARIABLE in os.environ:
            names = {checked_key(os.environ[KEY_VARIABLE], KEY_VARIABLE): ""}
        else:
            return None
        return cls(tuple((_digest(key), name) for key, name in names.items()))

    def name_in(self, headers: Headers) -> str | None:
        """The name of the key that a request has, or None if it has no valid one."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        digests = [_digest(each.strip()) for each in offered]
        return next((name for each in digests for known, name in self.names if hmac.compare_digest(each, known)), None)

    def opens(self, headers: Headers) -> bool:
        return self.name_in(headers) is not None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def route_path(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/")) or "/"


class RequireKey:
    """Puts the name of a request's key into `scope["state"]["key_name"]`. Without a key or a name, that is ""."""

    def __init__(
        self, app: ASGIApp, key: ApiKey | None, public: Container[str], refuse: Callable[[Scope, ApiError], Response]
    ) -> None:
        self._app, self._key, self._public, self._refuse = app, key, public, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        name = self._key.name_in(Headers(scope=scope)) if self._key else ""
        if name is not None or route_path(scope) in self._public:
            scope["state"] = {**scope.get("state", {}), "key_name": name or ""}
            return await self._app(scope, receive, send)
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        await self._refuse(scope, ApiError(message, code="invalid_api_key", status=401))(scope, receive, send)
