"""The tokenizer's routes, with vLLM's fields."""

from pydantic import Field

from ktray.api.body import ModelRequest
from ktray.api.errors import ApiError
from ktray.api.models import Models
from ktray.api.protocols.chat import ChatMessage, Conversation
from ktray.api.protocols.openai import error_body
from ktray.api.routes import Json, Lookup, Protocol, Route
from ktray.api.service import Service
from ktray.api.transcript import MAX_MESSAGES


class TokenizeRequest(Conversation, ModelRequest):
    messages: list[ChatMessage] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True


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
