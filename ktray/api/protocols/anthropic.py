"""Anthropic's messages."""

import secrets
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ktray.api.answers import Delta, Usage
from ktray.api.blocks import Block, Blocks, Change
from ktray.api.body import Fields, ModelRequest, json_object
from ktray.api.endpoint import Generation, named_event, to_json
from ktray.api.errors import ApiError, ContextError
from ktray.api.fields import Sampled, Schema, Stops, ToolName, checked_tools, skip_hosted, tool_choice
from ktray.api.protocols.openai import Format
from ktray.api.query import EFFORTS
from ktray.api.routes import Json, Protocol, Route
from ktray.api.service import Service
from ktray.api.transcript import MAX_MESSAGES, Piece, Transcript, as_parts, is_unfinished, text_of
from ktray.chat.conversation import Chat, Tool, ToolCall
from ktray.settings import Effort

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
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


class _Block(Piece):
    """The fields of every type that has a meaning here."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""
    tool_name: str | None = None  # of a reference to a tool
    content: "_Blocks" = Field([])
    source: Any = None

    @property
    def words(self) -> str | None:
        match self.source:
            case {"type": "text", "data": str(document)}:
                return document
        return text_of(self.content) if self.content else self.tool_name or super().words


def _as_blocks(value: Any) -> Any:
    """The result of one of Anthropic's own tools may be a single block."""
    return [value] if isinstance(value, dict) else as_parts(value)


_Blocks = Annotated[
    list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks, json_schema_input_type=list[Piece] | str)
]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: _Blocks = Field([])


class _Tool(Fields):
    type: str = "custom"
    name: ToolName | None = None
    description: str = ""
    input_schema: Schema | None = None


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: str
    budget_tokens: int | None = Field(None, ge=0)


class _OutputConfig(Fields):
    effort: Effort | None = None
    format: Format = Format()


class MessagesRequest(Sampled, ModelRequest):
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: _Blocks = Field([])
    tools: list[_Tool] = Field([], fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = Field([])
    stream: bool = False

    def chat(self) -> Chat:
        transcript, tools, choice = Transcript(), self._tools(), self.tool_choice
        transcript.add("system", self.system)
        for index, message in enumerate(self.messages):
            _add(transcript, message, f"messages[{index}].content")
        messages = transcript.messages()
        return Chat(
            messages,
            tools,
            tool_choice(tools, "required" if choice.type in ("any", "tool") else choice.type, choice.name),
            not choice.disable_parallel_tool_use,
            self.output_config.format.wanted,
            *self._thinking(),
            continues=is_unfinished(messages),
        )

    def _tools(self) -> list[Tool]:
        tools = []
        for tool in self.tools:
            if tool.name and (tool.type == "custom" or tool.input_schema is not None):
                tools.append(Tool(tool.name, tool.description, tool.input_schema or {}))
            else:
                skip_hosted(tool.type)
        return checked_tools(tools)

    def _thinking(self) -> tuple[bool | None, int | None]:
        effort, thinking = self.output_config.effort, self.thinking
        switch, budget = EFFORTS[effort]
        if thinking is None:
            return switch, budget
        return thinking.type != "disabled", budget if thinking.budget_tokens is None else thinking.budget_tokens


def _add(transcript: Transcript, message: _Message, param: str) -> None:
    blocks = message.content
    if message.role == "assistant":
        transcript.add_to_answer(
            "".join(block.text or "" for block in blocks),
            "".join(block.thinking for block in blocks),
            [ToolCall(block.id, block.name, to_json(block.input)) for block in blocks if block.type == "tool_use"],
        )
        return
    results = [block for block in blocks if block.type == "tool_result"]
    for result in results:
        transcript.add("tool", result.content, tool_call_id=result.tool_use_id)
    if len(results) < len(blocks) or not blocks:
        transcript.add(message.role, [block for block in blocks if block.type != "tool_result"], param)


def _create(service: Service, request: MessagesRequest) -> Generation:
    """The answer to a conversation."""
    query = request.query([request.chat()], max_tokens=request.max_tokens, stops=request.stop_sequences)
    return Generation(service.prepare(query), _Reply(request.stream, service.model_name))


def _count(service: Service, request: MessagesRequest) -> Json:
    """The length of a conversation's prompt."""
    return {"input_tokens": len(service.tokens(request.chat()))}


class _Reply:
    media_type = "text/event-stream"

    def __init__(self, streamed: bool, model_name: str) -> None:
        self.id, self.streamed, self._blocks = f"msg_{secrets.token_hex(12)}", streamed, Blocks()
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        """Here a call's input must be an object, and with an empty one the client would run a damaged call."""
        last, blocks = choices[0], Blocks(choices[0].parts)
        is_cut = {blocks.open.index} if blocks.open and last.finish == "length" else set()
        content = [
            _block(replace(block, kind="content") if block.is_unfinished_call and block.index not in is_cut else block)
            for block in blocks.all
        ]
        return self._head | {"content": content, **_ending(last, blocks), "usage": _usage(usage)}

    def start(self, usage: Usage) -> str:
        message = self.whole([Delta()], Usage(usage.prompt, usage.cached))
        return named_event("message_start", message=message)

    def chunk(self, delta: Delta) -> str:
        return "".join(map(_events, self._blocks.add(delta.parts, last=bool(delta.finish))))

    def heartbeat(self) -> str:
        return named_event("ping")

    def end(self, last: Delta, usage: Usage) -> str:
        ending = _ending(last, self._blocks)
        return named_event("message_delta", delta=ending, usage=_usage(usage)) + named_event("message_stop")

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


def _ending(last: Delta, blocks: Blocks) -> Json:
    has_no_call = last.finish == "tool_calls" and all(call.is_unfinished_call for call in blocks.calls)
    finish = "stop" if has_no_call else last.finish
    if finish == "stop" and last.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
    return {"stop_reason": finish and _STOP_REASONS[finish], "stop_sequence": None}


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
