"""Failures as an HTTP client sees them. Each protocol words them in its own way."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ktray.chat.errors import TextError
from ktray.errors import RequestError, UnavailableError

logger = logging.getLogger("ktray.api")
_warned: set[str] = set()
_MOST_WARNINGS = 500


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @staticmethod
    def of(error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case RequestError():
                return ApiError(str(error))
            case UnavailableError():
                return ApiError(str(error), code="engine_unavailable", status=503)
        return ApiError(f"internal error ({type(error).__name__}); see the server's log", status=500)


class ContextError(ApiError):
    """Agents compact their history when they recognise this, which many do by OpenAI's wording."""

    def __init__(self, tokens: int, context: int, param: str, exact: bool = True) -> None:
        """Unless the count is `exact`, counting stopped early, and the prompt has at least so many tokens."""
        self.count = str(tokens) if exact else f"at least {tokens}"
        message = (
            f"This model's maximum context length is {context} tokens, the answer included. However, the prompt has "
            f"{self.count} tokens. Please reduce the length of the {param}."
        )
        super().__init__(message, param, "context_length_exceeded")
        self.tokens, self.context = tokens, context


class DisconnectError(ApiError):
    """Nobody receives it, but it is logged and counted, with the status that nginx has for it."""

    def __init__(self) -> None:
        super().__init__("the client closed the connection", code="cancelled", status=499)


def unsupported(field: str, way_out: str = "leave it out") -> ApiError:
    return ApiError(f"{field} is not supported; {way_out}", field, "unsupported_parameter")


@contextmanager
def blaming(param: str, schema_param: str = "response_format") -> Iterator[None]:
    """For what the model cannot do with a field."""
    try:
        yield
    except TextError as error:
        raise ApiError(str(error), {"tools": "tools", "schema": schema_param}.get(error.field or "", param)) from None


def quoted(name: str) -> str:
    """A client's word, fit for a log."""
    return ascii(name[:60])


def warn_once(text: str) -> None:
    if text not in _warned and len(_warned) < _MOST_WARNINGS:
        _warned.add(text)
        logger.warning(text)
