"""An error as a response, in the form of the route's protocol."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from ktray.api.access import route_path
from ktray.api.endpoint import json_response
from ktray.api.errors import ApiError
from ktray.api.ledger import record_of
from ktray.api.protocols import PROTOCOLS
from ktray.api.routes import Json

_FORMS = {route.path: protocol.error for protocol in PROTOCOLS for route in protocol.routes}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "5"}, 503: {"retry-after": "10"}}


def refusal(scope: Scope, error: ApiError, beside: Json | None = None) -> Response:
    """`beside` has further fields for the body."""
    record_of(scope).fail(error)
    form = _FORMS.get(route_path(scope), PROTOCOLS[0].error)
    return json_response((beside or {}) | form(error), error.status, _HEADERS.get(error.status))


async def handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return refusal(request.scope, ApiError.of(error))
    failure = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
    response = refusal(request.scope, failure)
    response.headers.update(error.headers or {})
    return response
