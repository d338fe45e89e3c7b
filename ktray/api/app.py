"""The HTTP application: every protocol's routes, the page and monitoring, behind what all requests pass."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import compile_path

from ktray.api import page
from ktray.api.access import ApiKey, RequireKey
from ktray.api.dispatch import Dispatcher
from ktray.api.draining import Admit, Gate
from ktray.api.endpoint import json_response
from ktray.api.errors import ApiError
from ktray.api.ledger import Counts, Ledger
from ktray.api.models import Models, ServedModel
from ktray.api.monitoring import PROBES, Monitoring
from ktray.api.openapi import describe
from ktray.api.origins import APP_ORIGINS, RefuseOtherSites
from ktray.api.protocols import PROTOCOLS
from ktray.api.refusal import handle_error, refusal
from ktray.api.routes import Route
from ktray.errors import RequestError, UnavailableError

_ROUTES = [route for protocol in PROTOCOLS for route in protocol.routes]


def create_app(models: Sequence[ServedModel], key: ApiKey | None = None) -> FastAPI:
    """The options that hold for the whole endpoint are read from the first model."""
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    settings, served, gate = models[0].settings, Models(models), Gate()
    counts: Counts = Counter()
    dispatcher, monitoring = Dispatcher(served), Monitoring(served, key, gate, counts)
    description = describe(_ROUTES, {path: handle.__doc__ for path, handle in monitoring.routes.items()})
    app.state.gate = gate

    async def openapi(_: Request) -> Response:
        return json_response(description)

    for route in _ROUTES:
        if isinstance(route, Route):
            app.add_route(route.path, partial(dispatcher.post, route), ["POST"], name=route.path)
        else:
            app.add_route(route.path, partial(dispatcher.get, route), ["GET"], name=route.path)
    for path, handle in (own := {**monitoring.routes, "/openapi.json": openapi}).items():
        app.add_route(path, handle, ["GET"])
    page.add_routes(app)

    # Starlette answers with the handler of `Exception` and then raises again, so only real faults are logged.
    for kind in (ApiError, RequestError, UnavailableError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)
    # From the innermost outwards.
    app.add_middleware(Admit, gate=gate)
    app.add_middleware(RequireKey, key=key, public={*PROBES, *page.FILES}, refuse=refusal)
    if not key and "*" not in settings.allowed_origins:
        app.add_middleware(RefuseOtherSites, allowed=settings.allowed_origins, refuse=refusal)
    handler_of = _handlers([*(route.path for route in _ROUTES), *own])
    app.add_middleware(Ledger, counts=counts, handler_of=handler_of, logs=settings.log_requests)
    app.add_middleware(  # outermost, since a browser's preflight carries no key
        CORSMiddleware,
        allow_origins=settings.allowed_origins,
        allow_origin_regex=APP_ORIGINS,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["retry-after"],
    )
    return app


async def drain(app: FastAPI) -> None:
    """Refuses POSTs from now on, and returns when every request taken before has ended. Use the app's event loop."""
    await app.state.gate.close()


def _handlers(paths: Iterable[str]) -> Callable[[str], str]:
    """Names a request's route, even if it is refused before it is routed."""
    compiled = [*map(compile_path, paths)]

    def handler_of(path: str) -> str:
        names = (name for pattern, name, _ in compiled if pattern.match(path))
        return "/" if path in page.FILES else next(names, "other")

    return handler_of
