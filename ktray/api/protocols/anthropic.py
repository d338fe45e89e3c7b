"""Anthropic's messages."""

import secrets

from ktray.api.answers import Delta, Usage
from ktray.api.blocks import Block, Blocks, Change
from ktray.api.body import json_object
from ktray.api.endpoint import Generation, named_event
from ktray.api.errors import ApiError, ContextError
from ktray.api.protocols.anthropic_request import MessagesRequest
from ktray.api.routes import Json, Protocol, Route
from ktray.api.service import Service

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "a3RyYXk="  # clients drop a thought that has none, and nothing here checks it


def _create(service: Service, request: MessagesRequest) -> Generation:
    """The answer to a conversation."""
    query = request.query([request.chat()], request.output_constraint(), stops=request.stop_sequences)
    return Generation(service.prepare(query), _Reply(request.stream, service.model_name))


def _count(service: Service, request: MessagesRequest) -> Json:
    """The length of a conversation's prompt."""
    return {"input_tokens": len(service.tokens(request.chat(), constraint=request.output_constraint()))}


class _Reply:
    media_type = "text/event-stream"

    def __init__(self, streamed: bool, model_name: str) -> None:
        self.id, self.streamed, self._blocks = f"msg_{secrets.token_hex(12)}", streamed, Blocks()
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        content = [*map(_block, Blocks(choices[0].parts).all)]
        return self._head | {"content": content, **_ending(choices[0]), "usage": _usage(usage)}

    def start(self, usage: Usage) -> str:
        message = self.whole([Delta()], Usage(usage.prompt, usage.cached))
        return named_event("message_start", message=message)

    def chunk(self, delta: Delta) -> str:
        return "".join(map(_events, self._blocks.add(delta.parts, last=bool(delta.finish))))

    def heartbeat(self) -> str:
        return named_event("ping")

    def end(self, last: Delta, usage: Usage) -> str:
        return named_event("message_delta", delta=_ending(last), usage=_usage(usage)) + named_event("message_stop")

    def failure(self, error: ApiError) -> str:
        return named_event("error", error=_error(error)["error"])


def _block(block: Block) -> Json:
    if block.kind == "call":
        return {
            "type": "tool_use",
            "id": f"toolu_{block.key}",
            "name": block.name,
            "input": json_object(block.text) or {},
        }
    if block.kind == "thought":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _events(change: Change) -> str:
    what, block = change

    def grown(kind: str, field: str, text: str) -> str:
        return named_event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    if what == "open":
        return named_event("content_block_start", index=block.index, content_block=_block(block))
    if what == "grow":
        return grown(*_DELTAS[block.kind], block.pieces[-1])
    signature = grown("signature_delta", "signature", _SIGNATURE) if block.kind == "thought" else ""
    return signature + named_event("content_block_stop", index=block.index)


def _ending(last: Delta) -> Json:
    if last.finish == "stop" and last.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": last.finish and _STOP_REASONS[last.finish], "stop_sequence": None}


def _usage(usage: Usage) -> Json:
    """Here the kinds of input add up to the prompt."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
    }


def _error(error: ApiError) -> Json:
    message = str(error)
    if isinstance(error, ContextError):
        message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


PROTOCOL = Protocol(
    [Route("/v1/messages", _create, MessagesRequest), Route("/v1/messages/count_tokens", _count, MessagesRequest)],
    _error,
)
