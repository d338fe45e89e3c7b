"""Carries one generation over HTTP, for any protocol, until it ends or the client leaves."""

import asyncio
import io
import json
import operator
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ktray.api.answers import MAX_LOGPROBS, Answers, Delta, Usage, joined
from ktray.api.errors import ApiError, DisconnectError, logger
from ktray.api.ledger import Record, record_of

HEARTBEAT_SECONDS = 5.0  # clients and proxies give up on a silent stream, and a prompt may take minutes

# ASCII only: clients that split lines on U+2028 or U+0085 would otherwise cut an event in two.
# A function in a body stands for its result, so that a large answer need not be in memory all at once as objects.
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=operator.call)
to_json = _ENCODER.encode


def json_response(body: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(to_json(body), status, headers, "application/json")


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\ndata: {to_json({'type': name, **fields})}\n\n"


class Reply(Protocol):
    """How a protocol words the answer to one request. A stream's pieces may be empty, but for its heartbeat."""

    id: str  # empty in a protocol that gives an answer none
    streamed: bool
    media_type: str  # of the stream

    def whole(self, choices: list[Delta], usage: Usage) -> dict[str, Any]: ...

    def start(self, usage: Usage) -> str: ...

    def chunk(self, delta: Delta) -> str: ...

    def heartbeat(self) -> str:
        """An event that adds nothing. Some clients do not count a comment as a sign of life."""

    def end(self, last: Delta, usage: Usage) -> str:
        """After the chunk of the `last` delta."""

    def failure(self, error: ApiError) -> str:
        """In place of the end."""


class Generation(Response):
    """Watches for a disconnect all along; Starlette may notice one only when it next has to send."""

    def __init__(self, answers: Answers, reply: Reply) -> None:
        super().__init__()
        self._answers, self._reply = answers, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.id = self._reply.id
        answer = self._stream(record, send) if self._reply.streamed else self._send_whole(scope, receive, send)
        tasks = [asyncio.create_task(job) for job in (answer, _disconnect(receive))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            record.usage = self._answers.usage
        if tasks[0].cancelled():
            record.fail(DisconnectError())
        for task in tasks:
            if not task.cancelled():
                task.result()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        answers, deltas, logprobs = self._answers, [], 0
        async with answers.running():
            while answers.unfinished:
                deltas.append(delta := await answers.next())
                logprobs += sum(1 + len(each.likeliest) for each in delta.logprobs)
                if logprobs > MAX_LOGPROBS:
                    raise ApiError(f"the answers have over {MAX_LOGPROBS:,} log-probabilities; stream them", "logprobs")

        def worded() -> Response:
            """Unlike `encode`, `iterencode` lets other threads run, and so the other streams."""
            pieces = _ENCODER.iterencode(self._reply.whole(joined(deltas), answers.usage))
            with io.StringIO() as text:
                text.writelines(pieces)
                return Response(text.getvalue(), media_type="application/json")

        response = await asyncio.to_thread(worded)
        self._note_finish(record_of(scope))
        await response(scope, receive, send)

    async def _stream(self, record: Record, send: Send) -> None:
        answers, reply, clock = self._answers, self._reply, asyncio.get_running_loop().time
        async with answers.running():
            # The headers wait a while for the first output, so that a request that never starts gets an error status.
            delta = await self._next(deadline := clock() + HEARTBEAT_SECONDS)
            headers = {"content-type": reply.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
            raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
            record.status = 200
            await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
            text = reply.start(answers.usage)
            try:
                while True:
                    text += await self._worded(delta)
                    if delta and not answers.unfinished:
                        text += reply.end(delta, answers.usage)
                        self._note_finish(record)
                        break
                    if text or clock() >= deadline:
                        body = (text or reply.heartbeat()).encode()
                        await send({"type": "http.response.body", "body": body, "more_body": True})
                        text, deadline = "", clock() + HEARTBEAT_SECONDS
                    delta = await self._next(deadline)
            except Exception as error:
                record.fail(failure := ApiError.of(error))
                if failure.status == 500:
                    logger.exception("a stream failed")
                text += reply.failure(failure)
        await send({"type": "http.response.body", "body": text.encode()})

    def _note_finish(self, record: Record) -> None:
        """Before the last bytes are sent, since a client that has them may leave at once."""
        record.end(",".join(sorted(self._answers.finishes)))

    async def _next(self, deadline: float) -> Delta | None:
        try:
            async with asyncio.timeout_at(deadline) as timeout:
                return await self._answers.next()
        except TimeoutError:
            if not timeout.expired():
                raise
            return None

    async def _worded(self, delta: Delta | None) -> str:
        if delta and delta.prompt_logprobs:  # a long prompt's would hold up other streams
            return await asyncio.to_thread(self._reply.chunk, delta)
        return self._reply.chunk(delta) if delta else ""


class FailedStream(Response):
    """For an error that a protocol reports only inside a stream."""

    def __init__(self, reply: Reply, error: ApiError) -> None:
        super().__init__(reply.start(Usage()) + reply.failure(error), media_type=reply.media_type)
        self._id, self._error = reply.id, error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        record.id, record.status = self._id, self.status_code
        record.fail(self._error)
        await super().__call__(scope, receive, send)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
