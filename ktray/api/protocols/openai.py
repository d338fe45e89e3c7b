"""OpenAI's errors and model list, and what its chat and completions have in common."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from pydantic import Field

from ktray.api.answers import Delta, Usage
from ktray.api.body import Fields, ModelRequest
from ktray.api.endpoint import to_json
from ktray.api.errors import ApiError, unsupported
from ktray.api.fields import Sampled
from ktray.api.models import Models
from ktray.api.query import Prompt, Query
from ktray.api.routes import Json, Lookup, Protocol
from ktray.api.service import Service
from ktray.chat.codec import Codec
from ktray.messages.generation import Logprobs

_STARTED = int(time.time())
_DONE = "data: [DONE]\n\n"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class _StreamOptions(Fields):
    include_usage: bool = False


class CommonRequest(Sampled, ModelRequest):
    n: int = Field(1, ge=1, le=128)
    best_of: int | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    def choices_query(self, prompts: Sequence[Prompt], echo: bool = False, **others: Any) -> Query:
        if self.best_of not in (None, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs, and pick one")
        for name in ("max_tokens", "max_completion_tokens"):
            if getattr(self, name) == 0 and not echo:
                raise ApiError(f"{name}: must be greater than 0, unless echo is set", name)
        return self.query(prompts, self.constraint(), choices=self.n, **others)


class ChoiceReply(ABC):
    media_type = "text/event-stream"

    def __init__(self, request: CommonRequest, service: Service, id_prefix: str, kind: str) -> None:
        self.streamed, self._codec = request.stream, service.codec
        self._with_usage, self._with_tokens = request.stream_options.include_usage, request.return_token_ids
        self.id = f"{id_prefix}-{secrets.token_hex(12)}"
        self._head = {
            "id": self.id,
            "object": kind,
            "created": int(time.time()),
            "model": service.model_name,
        }
        self._finished: set[int] = set()

    @abstractmethod
    def _words(self, delta: Delta) -> Json:
        """A choice's own fields, `logprobs` among them."""

    def whole(self, choices: list[Delta], usage: Usage) -> Json:
        return self._head | {"choices": [partial(self._choice, each) for each in choices], "usage": _usage(usage)}

    def start(self, usage: Usage) -> str:
        return ""

    def chunk(self, delta: Delta) -> str:
        if delta.finish:
            self._finished.add(delta.index)
        is_news = delta.parts or delta.finish or delta.logprobs or self._with_tokens
        return self._chunk(delta) if is_news else ""

    def heartbeat(self) -> str:
        return self._chunk(Delta(min({*range(len(self._finished) + 1)} - self._finished)))

    def end(self, last: Delta, usage: Usage) -> str:
        return (_event(self._head | {"choices": [], "usage": _usage(usage)}) if self._with_usage else "") + _DONE

    def failure(self, error: ApiError) -> str:
        return _event(error_body(error)) + _DONE

    def _chunk(self, delta: Delta) -> str:
        return _event(self._head | {"choices": [self._choice(delta)]} | ({"usage": None} if self._with_usage else {}))

    def _choice(self, delta: Delta) -> Json:
        choice = {"index": delta.index, **self._words(delta), "finish_reason": delta.finish}
        return choice | {"token_ids": delta.tokens} if self._with_tokens else choice


def token_text(spelling: bytes) -> str:
    """Two tokens that are no whole characters must still differ, as they may be keys."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def scored_tokens(codec: Codec, delta: Delta) -> list[Json]:
    return [scored_token(codec, *each) for each in zip(delta.tokens, delta.logprobs, strict=False)]


def scored_token(codec: Codec, token: int, logprobs: Logprobs) -> Json:
    def entry(token: int, logprob: float) -> Json:
        spelling = codec.spelling(token)
        return {"token": token_text(spelling), "logprob": logprob, "bytes": [*spelling]}

    return entry(token, logprobs.chosen) | {"top_logprobs": [entry(*other) for other in logprobs.likeliest]}


def _event(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }


def _entry(name: str, context_length: int | None) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "ktray", "max_model_len": context_length}


async def _model(models: Models, name: str) -> Json:
    """One served model."""
    model = models.find(name)
    return _entry(model.name, await model.context_length())


async def _models(models: Models, _: str) -> Json:
    """The served models, whether they are ready or not."""
    return {"object": "list", "data": [_entry(*each) for each in (await models.context_lengths()).items()]}


PROTOCOL = Protocol(
    [Lookup("/v1/models", _models), Lookup("/v1/models/{model:path}", _model, of_one_model=True)], error_body
)
