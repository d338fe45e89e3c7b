"""Failures as an HTTP client sees them."""

from typing import Any

from ktray.errors import UnavailableError


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case UnavailableError():
                return cls(str(error), code="engine_unavailable", status=503)
        return cls(f"internal error ({type(error).__name__}); see the server's log", status=500)

    def as_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
