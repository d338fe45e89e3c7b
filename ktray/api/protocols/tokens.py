"""The tokenizer's routes, with vLLM's fields."""

from typing import Any

from pydantic import Field, model_validator

from ktray.api.body import ModelRequest
from ktray.api.errors import ApiError
from ktray.api.models import Models
from ktray.api.protocols.chat import ChatMessage, Conversation
from ktray.api.protocols.openai import error_body
from ktray.api.routes import Json, Lookup, Protocol, Route
from ktray.api.service import Service
from ktray.api.transcript import MAX_MESSAGES
from ktray.api.unbuilt import refuse_unbuilt

_TEMPLATE_FIELDS = ("add_generation_prompt", "continue_final_message", "chat_template", "functions")


class TokenizeRequest(Conversation, ModelRequest):
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_unbuilt(cls, value: Any) -> Any:
        """Only fields that would change the tokens are refused, so a whole chat request can be counted."""
        if isinstance(value, dict) and value.get("messages"):
            refuse_unbuilt({name: value.get(name) for name in _TEMPLATE_FIELDS}, cls.model_fields)
        return value


class DetokenizeRequest(ModelRequest):
    tokens: list[int] = Field(fail_fast=True)


def _tokenize(service: Service, request: TokenizeRequest) -> Json:
    """The tokens of a prompt, or of a conversation as the model would get it."""
    if (request.prompt is None) == (not request.messages):
        raise ApiError("give either a prompt or messages", "prompt")
    tokens = service.tokens(request.chat() if request.prompt is None else request.prompt, request.add_special_tokens)
    return {"tokens": tokens, "count": len(tokens), "max_model_len": service.limits.context_length}


def _detokenize(service: Service, request: DetokenizeRequest) -> Json:
    """The text of tokens, control tokens included."""
    service.check_tokens(request.tokens, "tokens")
    return {"prompt": service.spell(request.tokens)}


async def _describe(models: Models, name: str) -> Json:
    """The special tokens and the chat template, so that lm-eval needs no tokenizer of its own."""
    codec = models.find(name).codec
    return {**codec.named_tokens, "chat_template": codec.template_source}


PROTOCOL = Protocol(
    [
        Route("/tokenize", _tokenize, TokenizeRequest),
        Route("/detokenize", _detokenize, DetokenizeRequest),
        Lookup("/tokenizer_info", _describe, of_one_model=True),
    ],
    error_body,
)
