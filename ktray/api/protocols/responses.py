"""OpenAI's responses, without stored state."""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from starlette.responses import Response

from ktray.api.answers import Delta, Usage
from ktray.api.blocks import Block, Blocks, Change
from ktray.api.body import json_object
from ktray.api.endpoint import FailedStream, Generation, named_event
from ktray.api.errors import ApiError, ContextError
from ktray.api.protocols.openai import error_body, scored_token
from ktray.api.protocols.responses_request import Offered, ResponsesRequest
from ktray.api.routes import Json, Protocol, Route
from ktray.api.service import Service
from ktray.api.whole_calls import ScoredToken

# For each type of item: its id's prefix, the stem of its events' names, and the field that has the whole text.
_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def _respond(service: Service, request: ResponsesRequest) -> Response:
    """The answer to a conversation."""
    offered = request.offered()
    constraint = request.constraint(**{"text.format": request.text.format.wanted})
    query = request.query([request.chat(offered)], constraint, request.max_output_tokens, logprobs=request.logprobs)
    reply = _Reply(request, offered, service)
    try:
        return Generation(service.prepare(query), reply)
    except ContextError as error:
        if not request.stream:
            raise
        # OpenAI reports this inside the stream, and Codex recognises it only there.
        return FailedStream(reply, error)


class _Reply:
    media_type = "text/event-stream"

    def __init__(self, request: ResponsesRequest, offered: dict[str, Offered], service: Service) -> None:
        self.id, self.streamed, self._offered = f"resp_{secrets.token_hex(12)}", request.stream, offered
        self._blocks, self._numbers = Blocks(), itertools.count()
        self._codec, self._with_logprobs = service.codec, request.logprobs is not None
        self._unplaced: list[ScoredToken] = []  # the tokens since the last part
        self._placed: list[Json] = []  # the log-probabilities of the last piece of content
        self._logprobs: defaultdict[int, list[Json]] = defaultdict(list)  # by block
        self._head: Json = request.settings() | {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": service.model_name,
            "status": "in_progress",
            "store": False,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        for _ in self._changes(choices[0]):
            pass
        return self._finished(choices[0], usage)

    def start(self, usage: Usage) -> str:
        return self._event("created", response=self._head) + self.heartbeat()

    def chunk(self, delta: Delta) -> str:
        events = []
        for change, block in self._changes(delta):
            events.append({"open": self._opened, "grow": self._grown, "close": self._closed}[change](block))
        return "".join(events)

    def heartbeat(self) -> str:
        return self._event("in_progress", response=self._head)

    def end(self, last: Delta, usage: Usage) -> str:
        response = self._finished(last, usage)
        closing = self._closed(self._blocks.open, response["status"]) if self._blocks.open else ""
        return closing + self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> str:
        code = (
            error.code
            if isinstance(error, ContextError)
            else "server_error"
            if error.status >= 500
            else "invalid_prompt"
        )
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self._head | failed)

    def _changes(self, delta: Delta) -> Iterator[Change]:
        for part in delta.by_token if self._with_logprobs else delta.parts:
            if isinstance(part, ScoredToken):
                self._unplaced.append(part)
                continue
            for change, block in self._blocks.add([part]):
                if change == "grow" and block.kind == "content" and self._with_logprobs:
                    self._placed = [scored_token(self._codec, *each) for each in self._tokens_of(block)]
                    self._logprobs[block.index] += self._placed
                yield change, block
            self._unplaced = []

    def _tokens_of(self, block: Block) -> list[ScoredToken]:
        """Of the block's last piece. Those before its first, such as the end of reasoning, are no part of its text."""
        tokens = [each for each in self._unplaced if self._codec.piece(each.token)]
        if len(block.pieces) > 1:
            return tokens
        first, missing = len(tokens), len(block.pieces[0].encode())
        while first and missing > 0:
            first -= 1
            missing -= len(self._codec.piece(tokens[first].token))
        return tokens[first:]

    def _finished(self, last: Delta, usage: Usage) -> Json:
        blocks, status = self._blocks, "incomplete" if last.finish == "length" else "completed"
        return self._head | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, status if block is blocks.open else "completed") for block in blocks.all],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        }

    def _type(self, block: Block) -> str:
        if block.kind != "call":
            return "reasoning" if block.kind == "thought" else "message"
        offered = self._offered.get(block.name)
        return "custom_tool_call" if offered and offered.is_custom else "function_call"

    def _text(self, block: Block) -> str:
        """Where a model misnames a custom tool's one argument, its meaning is still plain."""
        if self._type(block) != "custom_tool_call" or not (arguments := json_object(block.text)):
            return block.text
        values = (arguments.get("input"), *arguments.values())
        return next((value for value in values if isinstance(value, str)), block.text)

    def _item(self, block: Block, status: str) -> Json:
        kind = self._type(block)
        prefix, _, field = _TYPES[kind]
        item: Json = {"type": kind, "id": f"{prefix}_{block.key}", "status": status}
        if block.kind != "call":
            own: Json = {"summary": []} if block.kind == "thought" else {"role": "assistant"}
            return item | own | {"content": [self._part(block)] if block.pieces else []}
        item |= {"call_id": f"call_{block.key}", "name": block.name, field: self._text(block)}
        if (offered := self._offered.get(block.name)) and offered.namespace:
            item |= {"name": offered.name, "namespace": offered.namespace}
        return item

    def _opened(self, block: Block) -> str:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        return (
            added if block.kind == "call" else added + self._within(block, "content_part.added", part=self._part(block))
        )

    def _grown(self, block: Block) -> str:
        return self._about_text(block, "delta", delta=self._text(block) if block.kind == "call" else block.pieces[-1])

    def _closed(self, block: Block, status: str = "completed") -> str:
        events = self._about_text(block, "done", **{_TYPES[self._type(block)][2]: self._text(block)})
        if block.kind != "call":
            events += self._within(block, "content_part.done", part=self._part(block))
        return events + self._event("output_item.done", output_index=block.index, item=self._item(block, status))

    def _about_text(self, block: Block, change: str, **fields: Any) -> str:
        scored = self._placed if change == "delta" else self._logprobs[block.index]
        logprobs: Json = {"logprobs": scored} if block.kind == "content" else {}
        return self._within(block, f"{_TYPES[self._type(block)][1]}.{change}", **fields, **logprobs)

    def _within(self, block: Block, name: str, **fields: Any) -> str:
        place = {"item_id": f"{_TYPES[self._type(block)][0]}_{block.key}", "output_index": block.index}
        return self._event(name, **place, **({} if block.kind == "call" else {"content_index": 0}), **fields)

    def _event(self, name: str, **fields: Any) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _part(self, block: Block) -> Json:
        if block.kind == "thought":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = {"logprobs": self._logprobs[block.index]} if self._with_logprobs else {}
        return {"type": "output_text", "text": block.text, "annotations": []} | logprobs


PROTOCOL = Protocol([Route("/v1/responses", _respond, ResponsesRequest)], error_body)
