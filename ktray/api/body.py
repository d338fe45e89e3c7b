"""Reads and validates a JSON request body, whatever its Content-Type."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_validator
from starlette.requests import ClientDisconnect, Request

from ktray.api.errors import ApiError
from ktray.errors import format_bytes

MAX_BODY_BYTES = 8 << 20  # about two million tokens of English


def check_unicode(text: str) -> str:
    """JSON can spell half of a surrogate pair, which is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"a lone surrogate at character {error.start} is not valid Unicode") from None
    return text


Text = Annotated[str, AfterValidator(check_unicode)]


class Fields(BaseModel):
    """A JSON object in which types are exact, null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


F = TypeVar("F", bound=Fields)


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                message = f"the request body is larger than {format_bytes(MAX_BODY_BYTES)}"
                raise ApiError(message, code="request_too_large", status=413)
    except ClientDisconnect:
        raise ApiError("the connection closed before the request body ended") from None
    return bytes(body)


def parse_body(body: bytes, schema: type[F]) -> F:
    try:
        value = json.loads(body)
    except RecursionError:
        raise ApiError("the request body is nested too deeply") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the request body is not valid JSON: {error}") from None
    except ValueError:
        raise ApiError("the request body holds an integer with too many digits") from None
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"]).lstrip(".")
        cause = first["msg"].removeprefix("Value error, ")
        raise ApiError(f"{param or 'the request body'}: {cause}", param or None) from None
