"""Ollama's chat and generate, and the routes by which its clients discover a model."""

import hashlib
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from starlette.responses import Response

from ktray.api.answers import Delta, Usage
from ktray.api.blocks import Block, Blocks
from ktray.api.body import Fields, ModelRequest, json_object
from ktray.api.constraints import ANY_OBJECT, Schema
from ktray.api.endpoint import Generation, to_json
from ktray.api.errors import ApiError, ContextError, unsupported
from ktray.api.fields import Alternatives, Sampled
from ktray.api.models import Models
from ktray.api.protocols.chat import FunctionCall, ToolFields
from ktray.api.protocols.openai import scored_tokens
from ktray.api.query import Prompt
from ktray.api.routes import Json, Lookup, Protocol, Route
from ktray.api.service import Service
from ktray.api.transcript import MAX_MESSAGES, Piece, Role, Transcript, is_unfinished
from ktray.api.unbuilt import STATELESS, refuse_unbuilt
from ktray.chat.conversation import Chat

_VERSION = "0.13.0"  # of the protocol; clients switch features off for one that they find too old
_FAMILY = "ktray"


def _now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


_STARTED = _now()


class _Options(Sampled):
    model_config = ConfigDict(strict=False)  # Ollama's clients write 40.0 for 40, and some "0.7" for 0.7.

    num_predict: int = -1


def _as_schema(value: Any) -> Any:
    return ANY_OBJECT if value == "json" else None if value == "" else value


class _Request(ModelRequest):
    options: _Options = Field(default_factory=lambda: _Options.model_validate({}))
    format: Annotated[Schema | None, BeforeValidator(_as_schema, json_schema_input_type=Json | Literal["json", ""])] = (
        None
    )
    stream: bool = True
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, value: Any) -> Any:
        """Options also count at the top level. Two win there: Ollama's own `think`, and a salt that a proxy added."""
        if not isinstance(value, dict) or not isinstance(options := value.get("options") or {}, dict):
            return value
        refuse_unbuilt(value, cls.model_fields)
        outer = {name: item for name, item in value.items() if name in _Options.model_fields and item is not None}
        inner = {name: item for name, item in options.items() if item is not None}
        winning = {name: outer[name] for name in ("think", "cache_salt") if outer.get(name, "") != ""}
        return value | {"options": outer | inner | winning}

    @classmethod
    def reads(cls, name: str) -> bool:
        return super().reads(name) or _Options.reads(name)

    @property
    def has_own_grammar(self) -> bool:
        return self.options.has_own_grammar

    def chat(self, transcript: Transcript) -> Chat:
        messages, (switch, budget) = transcript.messages(), self.options.switch_and_budget()
        return Chat(
            messages,
            thinking=switch,
            thinking_budget=budget,
            continues=is_unfinished(messages),
            template_variables=self.options.chat_template_kwargs,
        )

    def answer(self, service: Service, prompt: Prompt | None) -> Response | Json:
        reply, options = _Reply(self, service), self.options
        if prompt is None:  # a client's way to have a model loaded
            return reply.line(Delta()) | {"done": True, "done_reason": "load"}
        query = options.query(
            [prompt],
            options.constraint(format=self.format),
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return Generation(service.prepare(query), reply)


def _pieces(text: str, images: list[str]) -> list[Piece]:
    return [Piece(text=text), *(Piece(type="image") for _ in images)]


class _Message(Fields):
    role: Role
    content: str = ""
    thinking: str = ""
    images: list[str] = Field([], max_length=1000)
    tool_calls: list[FunctionCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    tool_name: str = ""


class OllamaChatRequest(_Request, ToolFields):
    messages: list[_Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)


class OllamaGenerateRequest(_Request):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    images: list[str] = Field([], max_length=1000)
    suffix: str = ""
    template: str = ""
    context: list[int] = Field([], fail_fast=True)


class OllamaShowRequest(ModelRequest):
    name: str = ""  # as older clients call the model

    @property
    def asked_model(self) -> str:
        return self.model or self.name


def _chat(service: Service, request: OllamaChatRequest) -> Response | Json:
    """The answer to a conversation."""
    if not request.messages:
        return request.answer(service, None)
    transcript = Transcript()
    for index, message in enumerate(request.messages):
        transcript.add(
            message.role,
            _pieces(message.content, message.images),
            f"messages[{index}].images",
            name=message.tool_name,
            reasoning=message.thinking,
            tool_calls=[each.call() for each in message.tool_calls],
            tool_call_id=message.tool_call_id,
        )
    tools, choice = request.tools_and_choice()
    chat = replace(
        request.chat(transcript), tools=tools, tool_choice=choice, parallel_calls=request.parallel_tool_calls
    )
    return request.answer(service, chat)


def _generate(service: Service, request: OllamaGenerateRequest) -> Response | Json:
    """The answer to one prompt, which goes through the chat template unless it is raw."""
    for name in ("images", "suffix", "template"):
        if getattr(request, name):
            raise unsupported(name)
    if request.context:
        raise unsupported("context", f"{STATELESS} to /api/chat")
    if request.raw or not request.prompt:
        return request.answer(service, request.prompt or None)
    transcript = Transcript()
    transcript.add("system", [Piece(text=request.system)])
    transcript.add("user", [Piece(text=request.prompt)])
    return request.answer(service, request.chat(transcript))


class _Reply:
    id, media_type = "", "application/x-ndjson"

    def __init__(self, request: _Request, service: Service) -> None:
        self.streamed, self._service, self._is_chat = request.stream, service, isinstance(request, OllamaChatRequest)
        self._began = time.monotonic_ns()

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return self.line(choices[0]) | self._summary(choices[0], usage)

    def start(self, usage: Usage) -> str:
        return ""

    def chunk(self, delta: Delta) -> str:
        return to_json(self.line(delta)) + "\n" if delta.parts or delta.logprobs else ""

    def heartbeat(self) -> str:
        return to_json(self.line(Delta())) + "\n"

    def end(self, last: Delta, usage: Usage) -> str:
        return to_json(self.line(Delta()) | self._summary(last, usage)) + "\n"

    def failure(self, error: ApiError) -> str:
        return to_json(_error(error)) + "\n"

    def line(self, delta: Delta) -> Json:
        blocks = Blocks(delta.parts)
        content = blocks.text_of("content")
        others = {"thinking": blocks.text_of("thought"), "tool_calls": [*map(_call, blocks.calls)]}
        others = {name: value for name, value in others.items() if value}
        line: Json = {"model": self._service.model_name, "created_at": _now(), "done": False}
        line |= (
            {"message": {"role": "assistant", "content": content} | others}
            if self._is_chat
            else {"response": content} | others
        )
        return line | {"logprobs": scored_tokens(self._service.codec, delta)} if delta.logprobs else line

    def _summary(self, last: Delta, usage: Usage) -> Json:
        now = time.monotonic_ns()
        return {
            "done": True,
            "done_reason": "length" if last.finish == "length" else "stop",
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": usage.prompt,
            "prompt_eval_cached_count": usage.cached,
            "prompt_eval_duration": usage.first_token_at - self._began,
            "eval_count": usage.completion,
            "eval_duration": now - usage.first_token_at,
        }


def _call(block: Block) -> Json:
    return {"id": f"call_{block.key}", "function": {"name": block.name, "arguments": json_object(block.text)}}


def _details() -> Json:
    unknown = dict.fromkeys(("parent_model", "format", "parameter_size", "quantization_level"), "")
    return unknown | {"family": _FAMILY, "families": [_FAMILY]}


def _entry(name: str, context_length: int | None) -> Json:
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()
    model = {"name": name, "model": name, "modified_at": _STARTED, "size": 0, "digest": digest, "details": _details()}
    return model | {"context_length": context_length}


async def _tags(models: Models, _: str) -> Json:
    """The served models, whether they are ready or not."""
    return {"models": [_entry(*each) for each in (await models.context_lengths()).items()]}


async def _loaded(models: Models, _: str) -> Json:
    """The models that are ready."""
    return {"models": [_entry(name, length) for name, length in (await models.context_lengths()).items() if length]}


def _show(service: Service, _: OllamaShowRequest) -> Json:
    """What a model can do, and its context length."""
    codec = service.codec
    abilities = {"completion": True, "tools": codec.template_source, "thinking": codec.can_reason}
    return {
        "modified_at": _STARTED,
        "template": codec.template_source or "",
        "parameters": f"num_ctx {service.limits.context_length}",
        "details": _details(),
        "model_info": {"general.architecture": _FAMILY, f"{_FAMILY}.context_length": service.limits.context_length},
        "capabilities": [name for name, has in abilities.items() if has],
    }


async def _version(*_: Any) -> Json:
    """The version of Ollama's protocol."""
    return {"version": _VERSION}


def _error(error: ApiError) -> Json:
    if isinstance(error, ContextError):
        return {"error": f"the input length exceeds the context length ({error.count} tokens, of {error.context})"}
    return {"error": str(error)}


PROTOCOL = Protocol(
    [
        Route("/api/chat", _chat, OllamaChatRequest),
        Route("/api/generate", _generate, OllamaGenerateRequest),
        Route("/api/show", _show, OllamaShowRequest),
        Lookup("/api/tags", _tags),
        Lookup("/api/ps", _loaded),
        Lookup("/api/version", _version),
    ],
    _error,
)
