"""Parses and validates a JSON request body, whatever its Content-Type."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ktray.api.errors import ApiError, quoted, warn_once
from ktray.chat.text_stream import whole_characters

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # parsing holds the GIL, and so every stream, for about 0.1 s a million

_Path = tuple[str | int, ...]


class Fields(BaseModel):
    """A JSON object in which types are exact, null means the default, and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}

    @classmethod
    def reads(cls, name: str) -> bool:
        return name in cls.model_fields

    @property
    def has_own_grammar(self) -> bool:
        """Trying out a client's grammar can take seconds, however short it is."""
        return False


class ModelRequest(Fields):
    """A whole body."""

    model: str = ""

    @property
    def asked_model(self) -> str:
        return self.model


F = TypeVar("F", bound=Fields)


def too_large(message: str) -> ApiError:
    return ApiError(message, code="request_too_large", status=413)


def parse_body(body: bytearray, schema: type[F], route: str) -> F:
    value = _load(body)
    try:
        fields = schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _error_at(first["loc"], first["msg"].removeprefix("Value error, ")) from None
    for name in _unknown(value, schema):
        warn_once(f"{route} ignores the field {quoted(name)}")
    return fields


def json_object(text: str) -> dict[str, Any] | None:
    """A call's arguments, if they are complete."""
    try:
        return json.loads(text, parse_float=lambda number: float(number) if math.isfinite(float(number)) else number)
    except ValueError:
        return None


def _load(body: bytearray) -> Any:
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise too_large(f"the request body has more than {MAX_VALUES:,} commas and opening brackets")
    try:
        return checked_json(json.loads(body))
    except RecursionError:
        raise ApiError(f"the request body is nested too deeply; the limit is {MAX_DEPTH} levels") from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the request body is not valid JSON: {error}") from None
    except ValueError:
        raise ApiError("the request body holds an integer with too many digits") from None


def checked_json(value: Any, path: _Path = ()) -> Any:
    """Half a character is mended, since an agent would resend it, and be refused, on every later turn."""
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, float) and not math.isfinite(value):
        raise _error_at(path, "must be a finite number")
    if isinstance(value, dict | list) and len(path) >= MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {whole_characters(key): checked_json(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [item if type(item) is int else checked_json(item, (*path, index)) for index, item in enumerate(value)]
    return value


def _unknown(value: dict[str, Any], schema: type[Fields]) -> Iterator[str]:
    return (name for name, item in value.items() if item is not None and not schema.reads(name))


def _error_at(path: Iterable[str | int], cause: str) -> ApiError:
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:60]}" for key in path).lstrip(".")
    return ApiError(f"{param or 'the request body'}: {cause}", param or None)
