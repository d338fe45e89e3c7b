"""Receives request bodies, within limits on their bytes and their time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request

from ktray.api.body import too_large
from ktray.api.errors import ApiError, DisconnectError
from ktray.errors import format_bytes

MAX_BODY_BYTES = 32 << 20  # agents resend every screenshot of their history
MAX_HELD_BYTES = 256 << 20  # of all bodies, from their first byte until their prompts are tokenised
SILENCE_SECONDS, UPLOAD_SECONDS = 30, 300
_SMALL_BYTES = 64 << 10  # such a body is never refused for the sake of large ones


@dataclass(eq=False)
class _Upload:
    timeout: asyncio.Timeout
    body: bytearray = field(default_factory=bytearray)
    is_dropped: bool = False


class Uploads:
    """For one event loop. When room runs out, the upload that has been silent the longest makes way."""

    def __init__(self) -> None:
        self._held = 0
        self._large: dict[_Upload, None] = {}  # that are unfinished, the longest silent first

    @asynccontextmanager
    async def body_of(self, request: Request) -> AsyncIterator[bytearray]:
        """The body counts as held until the context ends."""
        upload = _Upload(asyncio.timeout(SILENCE_SECONDS))
        try:
            await self._receive(request, upload)
            yield upload.body
        finally:
            self._let_go(upload)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + UPLOAD_SECONDS
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if upload.is_dropped or not self._take(upload, chunk):
                        raise _no_room()
                    upload.timeout.reschedule(min(deadline, clock() + SILENCE_SECONDS))
        except ClientDisconnect:
            raise DisconnectError from None
        except TimeoutError:
            limits = f"it may take {UPLOAD_SECONDS} s, and pause for {SILENCE_SECONDS} s"
            late = ApiError(f"the request body did not arrive in time; {limits}", code="request_timeout", status=408)
            raise _no_room() if upload.is_dropped else late from None
        finally:
            self._large.pop(upload, None)

    def _take(self, upload: _Upload, chunk: bytes) -> bool:
        """Whether there is room for it."""
        size = len(upload.body) + len(chunk)
        if size > MAX_BODY_BYTES:
            raise too_large(f"the request body is larger than {format_bytes(MAX_BODY_BYTES)}")
        if size > _SMALL_BYTES:
            self._large.pop(upload, None)
            while self._held + len(chunk) > MAX_HELD_BYTES:
                if not self._large:
                    return False
                self._drop(next(iter(self._large)))
            self._large[upload] = None
        upload.body += chunk
        self._held += len(chunk)
        return True

    def _drop(self, upload: _Upload) -> None:
        del self._large[upload]
        self._let_go(upload)
        upload.is_dropped = True
        if not upload.timeout.expired():
            upload.timeout.reschedule(0)

    def _let_go(self, upload: _Upload) -> None:
        """Frees the bytes now, since an error's traceback may keep the upload until the next garbage collection."""
        self._held -= len(upload.body)
        upload.body = bytearray()


def _no_room() -> ApiError:
    message = f"the request bodies that are arriving or waiting take over {format_bytes(MAX_HELD_BYTES)}; retry"
    return ApiError(message, code="rate_limit_exceeded", status=429)
