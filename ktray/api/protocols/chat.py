"""OpenAI's chat completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from ktray.api.answers import Delta
from ktray.api.blocks import Block, Blocks
from ktray.api.body import Fields
from ktray.api.constraints import Schema
from ktray.api.endpoint import Generation, to_json
from ktray.api.fields import Alternatives, ToolChoice, ToolName, checked_tools, skip_hosted, tool_choice
from ktray.api.protocols.openai import ChoiceReply, CommonRequest, error_body, scored_tokens
from ktray.api.reasoning import Reasoned
from ktray.api.routes import Json, Protocol, Route
from ktray.api.service import Service
from ktray.api.transcript import MAX_MESSAGES, Pieces, Role, Transcript, Verbosity
from ktray.chat.conversation import Chat, Tool, ToolCall


def _as_json(value: Any) -> Any:
    return to_json(value) if isinstance(value, dict) else value


class _Called(Fields):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_json, json_schema_input_type=str | Json)] = "{}"


class FunctionCall(Fields):
    id: str = ""
    function: _Called

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments or "{}")


class _Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Schema = Field({})


class FunctionTool(Fields):
    type: str = "function"
    function: _Function | None = None

    @model_validator(mode="after")
    def _has_function(self) -> "FunctionTool":
        if self.type == "function" and not self.function:
            raise ValueError("a tool of type function needs a function")
        return self


def function_tools(given: Sequence[FunctionTool]) -> list[Tool]:
    for tool in given:
        if not tool.function:
            skip_hosted(tool.type)
    return checked_tools([Tool(**dict(tool.function)) for tool in given if tool.function])


class ChatMessage(Fields):
    role: Role
    content: Pieces
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # as some clients send it back
    tool_calls: list[FunctionCall] = Field([], fail_fast=True)
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _content_may_be_absent(cls, value: Any) -> Any:
        is_optional = isinstance(value, dict) and value.get("role") in ("assistant", "tool")
        return value | {"content": []} if is_optional and value.get("content") is None else value


class _Named(Fields):
    name: str


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[FunctionTool] = Field([], fail_fast=True)


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function", "allowed_tools"]
    function: _Named | None = None
    allowed_tools: _Allowed = _Allowed.model_validate({})


def as_choice(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


class ToolFields(Fields):
    tools: list[FunctionTool] = Field([], fail_fast=True)
    tool_choice: Annotated[
        _ToolChoice,
        BeforeValidator(as_choice, json_schema_input_type=_ToolChoice | Literal["auto", "none", "required"]),
    ] = _ToolChoice(type="auto")
    parallel_tool_calls: bool = True

    def tools_and_choice(self) -> tuple[list[Tool], ToolChoice]:
        mode: Literal["auto", "none", "required"]
        tools, choice = function_tools(self.tools), self.tool_choice
        if choice.type == "allowed_tools":
            names = {tool.name for tool in function_tools(choice.allowed_tools.tools)}
            tools, mode = [tool for tool in tools if tool.name in names], choice.allowed_tools.mode
        else:
            mode = "required" if choice.type == "function" else choice.type
        return tools, tool_choice(tools, mode, choice.function.name if choice.function else None)


def _as_document(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) else value


_Document = Annotated[Json, BeforeValidator(_as_document, json_schema_input_type=Json | str)]


class Conversation(ToolFields, Reasoned):
    """The fields that decide the prompt."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    verbosity: Verbosity = "medium"
    documents: list[_Document] = Field([], fail_fast=True)
    continue_final_message: bool = False

    def chat(self) -> Chat:
        transcript = Transcript()
        for index, message in enumerate(self.messages):
            transcript.add(
                message.role,
                message.content,
                f"messages[{index}].content",
                name=message.name,
                reasoning=message.reasoning_content or message.reasoning,
                tool_calls=[each.call() for each in message.tool_calls],
                tool_call_id=message.tool_call_id,
            )
        return Chat(
            transcript.messages(self.verbosity),
            *self.tools_and_choice(),
            self.parallel_tool_calls,
            None,
            *self.switch_and_budget(),
            continues=self.continue_final_message and self.messages[-1].role == "assistant",
            template_variables=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
        )


class ChatRequest(CommonRequest, Conversation):
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def _chat(service: Service, request: ChatRequest) -> Generation:
    """The answer to a conversation."""
    logprobs = request.top_logprobs if request.logprobs or request.top_logprobs else None
    query = request.choices_query([request.chat()], logprobs=logprobs)
    return Generation(service.prepare(query), _Reply(request, service))


class _Reply(ChoiceReply):
    def __init__(self, request: ChatRequest, service: Service) -> None:
        super().__init__(request, service, "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion")
        self._blocks: defaultdict[int, Blocks] = defaultdict(Blocks)

    def _words(self, delta: Delta) -> Json:
        logprobs = {"content": scored_tokens(self._codec, delta), "refusal": None} if delta.logprobs else None
        message = {"delta": self._news(delta)} if self.streamed else {"message": _message(Blocks(delta.parts))}
        return message | {"logprobs": logprobs}

    def _news(self, delta: Delta) -> Json:
        """Clients join every string in a stream's deltas, so the role is sent once."""
        news: Json = {} if delta.index in self._blocks else {"role": "assistant"}
        blocks = self._blocks[delta.index]
        for change, block in blocks.add(delta.parts):
            if change == "grow" and block.kind == "call":
                news.setdefault("tool_calls", []).append({"index": len(blocks.calls) - 1} | _call(block))
            elif change == "grow":
                field = "content" if block.kind == "content" else "reasoning_content"
                news[field] = news.get(field, "") + block.pieces[-1]
        return news if delta.parts else news | {"content": ""}


def _call(block: Block) -> Json:
    return {"id": f"call_{block.key}", "type": "function", "function": {"name": block.name, "arguments": block.text}}


def _message(blocks: Blocks) -> Json:
    content, reasoning, calls = blocks.text_of("content"), blocks.text_of("thought"), [*map(_call, blocks.calls)]
    message = {"role": "assistant", "content": content if content or not calls else None}
    return message | {name: value for name, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}


PROTOCOL = Protocol([Route("/v1/chat/completions", _chat, ChatRequest)], error_body)
