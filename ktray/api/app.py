"""The HTTP application: every protocol's routes, health, and errors as JSON."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ktray.api import openai
from ktray.api.errors import ApiError
from ktray.api.service import Defaults, Service
from ktray.chat.codec import Codec
from ktray.errors import UnavailableError
from ktray.messages.generation import EngineClient

_PROTOCOLS = (openai.add_routes,)


def create_app(engine: EngineClient, codec: Codec, model_name: str, defaults: Defaults | None = None) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    service = Service(engine, codec, model_name, defaults or Defaults())
    for add_routes in _PROTOCOLS:
        add_routes(app, service)

    @app.get("/health")
    async def health() -> dict[str, str]:
        await engine.check_health()
        return {"status": "ok"}

    @app.get("/stats")
    async def stats() -> dict[str, Any]:
        return await engine.stats()

    # Starlette answers with the handler of `Exception` and then raises again, so only real faults are logged.
    for kind in (ApiError, UnavailableError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
        headers = error.headers
    else:
        failure, headers = ApiError.of(error), None
    # Escaped to ASCII, since a message may quote input that is not valid Unicode.
    return Response(json.dumps(failure.as_json()), failure.status, headers, "application/json")
