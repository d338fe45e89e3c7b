"""What became of each request: a count for /metrics, and for a POST one line in the log.

Whoever ends a request notes it in the request's `Record`. Watching `send` would cost a call for every token.
"""

import asyncio
import json
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ktray.api.access import route_path
from ktray.api.answers import Usage
from ktray.api.errors import ApiError, DisconnectError

request_logger = logging.getLogger("ktray.requests")
Counts = Counter[tuple[str, int]]  # by handler and status

_IN_SCOPE = "ktray.record"
_NOT_PLAIN = re.compile(r"[^\w./:,@+-]", re.ASCII)
_MOST_CHARACTERS = 128  # of a client's word


@dataclass
class Record:
    began: int = field(default_factory=time.monotonic_ns)
    id: str = ""  # of the answer, in a protocol that has one
    model: str | None = None
    status: int | None = None  # once the headers are on their way
    outcome: str | None = None
    usage: Usage | None = None

    def end(self, outcome: str, status: int = 200) -> None:
        """The first ending counts, and a stream keeps the status that it began with."""
        self.outcome, self.status = self.outcome or outcome, self.status or status

    def fail(self, error: ApiError) -> None:
        self.end(error.code or HTTPStatus(error.status).name.lower(), error.status)


def record_of(scope: Scope) -> Record:
    return scope[_IN_SCOPE]


class Ledger:
    def __init__(self, app: ASGIApp, counts: Counts, handler_of: Callable[[str], str], logs: bool) -> None:
        """`handler_of` maps every path to one of a few names."""
        self._app, self._counts, self._handler_of, self._logs = app, counts, handler_of, logs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope[_IN_SCOPE] = Record()

        async def receive_or_disconnect() -> Message:
            """Under Serve, `receive` is a call to the proxy, which a disconnect may cancel before this task."""
            try:
                return await receive()
            except Exception:
                return {"type": "http.disconnect"}

        try:
            await self._app(scope, receive_or_disconnect, send)
            record.end("ok")
        except asyncio.CancelledError:  # which is how Serve tells of a disconnect
            record.fail(DisconnectError())
            raise
        except Exception as error:
            record.fail(ApiError.of(error))
            raise
        finally:
            self._counts[self._handler_of(route_path(scope)), record.status or 500] += 1
            if self._logs and scope["method"] == "POST":
                request_logger.info(_line(record, scope))


def _line(record: Record, scope: Scope) -> str:
    """What a request never came to have is left out."""

    def seconds_until(moment: int) -> str:
        return f"{(moment - record.began) / 1e9:.3f}s"

    header_id = Headers(scope=scope).get("x-request-id")
    fields: dict[str, object] = {
        "time": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "id": record.id or f"req_{secrets.token_hex(12)}",
        "x_request_id": _plain(header_id) if header_id else None,
        "key_name": _quoted(scope.get("state", {}).get("key_name")),
        "route": _plain(route_path(scope)),
        "model": _quoted(record.model),
        "status": record.status,
        "outcome": record.outcome,
    }
    if usage := record.usage:
        fields |= {"prompt_tokens": usage.prompt, "cached_tokens": usage.cached, "completion_tokens": usage.completion}
        fields["first_token"] = seconds_until(usage.first_token_at) if usage.first_token_at else None
    fields["total"] = seconds_until(time.monotonic_ns())
    return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


def _quoted(name: str | None) -> str | None:
    """For a name that the operator chose."""
    return json.dumps(name) if name and _NOT_PLAIN.search(name) else name or None


def _plain(text: str) -> str:
    """So that a client can add no field and no line, whatever reads the log."""
    return _NOT_PLAIN.sub("_", text[:_MOST_CHARACTERS])
