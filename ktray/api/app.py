"""The HTTP application: every protocol's routes, the page, health, and errors as JSON."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Scope

from ktray.api import page
from ktray.api.access import ApiKey, RequireKey, route_path
from ktray.api.body import parse_body, read_body
from ktray.api.endpoint import json_response
from ktray.api.errors import ApiError
from ktray.api.openapi import describe
from ktray.api.protocols import PROTOCOLS
from ktray.api.query import Defaults
from ktray.api.routes import Json, Route
from ktray.api.service import Service
from ktray.api.traffic import Traffic
from ktray.chat.codec import Codec
from ktray.errors import RequestError, UnavailableError
from ktray.messages.generation import EngineClient
from ktray.settings import Settings

_ROUTES = [route for protocol in PROTOCOLS for route in protocol.routes]
_ERROR_FORMS = {route.path: protocol.error for protocol in PROTOCOLS for route in protocol.routes}
# Large requests wait for each other, and leave the usual threads to small ones and to finished answers.
_LARGE_BODY_BYTES, _LARGE_BODY_THREADS = 32 << 10, ThreadPoolExecutor(2)
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "5"}, 503: {"retry-after": "10"}}


def create_app(engine: EngineClient, codec: Codec, settings: Settings, key: ApiKey | None = None) -> FastAPI:
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    defaults = Defaults.of(settings, codec.sampling_defaults)
    traffic = Traffic(settings.max_batch_size + settings.max_queue)

    async def open_service() -> Service:
        return Service(engine, codec, settings.served_name, defaults, traffic, await engine.limits())

    for route in _ROUTES:
        app.add_route(route.path, _endpoint(route, open_service, traffic), ["POST" if route.body else "GET"])
    page.add_routes(app)
    description = describe(_ROUTES, {"/health": "Whether the engine can answer.", "/stats": "Counters and layout."})

    @app.get("/health")
    async def health() -> Json:
        await engine.check_health()
        return {"status": "ok"}

    @app.get("/stats")
    async def stats() -> Json:
        return await engine.stats() | {"served": traffic.totals}

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return json_response(description)

    # Starlette answers with the handler of `Exception` and then raises again, so only real faults are logged.
    for kind in (ApiError, RequestError, UnavailableError, HTTPException, Exception):
        app.add_exception_handler(kind, _handle_error)
    if key:
        app.add_middleware(RequireKey, key=key, public={"/health", *page.FILES}, refuse=_error_response)
    if origins := settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["retry-after"]}
        app.add_middleware(CORSMiddleware, allow_origins=origins, **everything)  # type: ignore[arg-type]
    return app


def _endpoint(
    route: Route, open_service: Callable[[], Awaitable[Service]], traffic: Traffic
) -> Callable[[Request], Awaitable[Response]]:
    def answer(service: Service, body: bytes) -> Response:
        result = route.handle(service, route.body and parse_body(body, route.body, route.path))
        return result if isinstance(result, Response) else json_response(result)

    async def get(_: Request) -> Response:
        return answer(await open_service(), b"")

    async def post(request: Request) -> Response:
        body = await read_body(request)
        with traffic.places(1):
            threads = _LARGE_BODY_THREADS if len(body) > _LARGE_BODY_BYTES else None
            return await asyncio.get_running_loop().run_in_executor(threads, answer, await open_service(), body)

    return post if route.body else get


async def _handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _error_response(request.scope, ApiError.of(error))
    failure = ApiError(f"{error.detail}: {request.method} {request.scope['path']}", status=error.status_code)
    response = _error_response(request.scope, failure)
    response.headers.update(error.headers or {})
    return response


def _error_response(scope: Scope, error: ApiError) -> Response:
    form = _ERROR_FORMS.get(route_path(scope), PROTOCOLS[0].error)
    return json_response(form(error), error.status, _ERROR_HEADERS.get(error.status))
