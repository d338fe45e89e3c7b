"""Takes a request to its model and to its protocol's handler."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from ktray.api.body import ModelRequest, parse_body, read_body
from ktray.api.endpoint import json_response
from ktray.api.ledger import record_of
from ktray.api.models import Models
from ktray.api.routes import Lookup, Route
from ktray.api.service import Service
from ktray.api.traffic import Limit

# Large requests wait for each other, and leave the usual threads to small ones and to finished answers.
_LARGE_BODY_BYTES, _LARGE_BODY_THREADS = 32 << 10, ThreadPoolExecutor(2)


class Dispatcher:
    def __init__(self, models: Models) -> None:
        self._models = models
        # Until a body is parsed, its model is unknown, and so is its queue.
        self._parsing = Limit(sum(model.traffic.capacity for model in models), "bodies waiting to be parsed")

    async def get(self, route: Lookup, request: Request) -> Response:
        return json_response(await route.handle(self._models, asked_model(request)))

    async def post(self, route: Route, request: Request) -> Response:
        body, in_thread = await read_body(request), asyncio.get_running_loop().run_in_executor
        threads = _LARGE_BODY_THREADS if len(body) > _LARGE_BODY_BYTES else None
        with self._parsing.places(1):
            fields = await in_thread(threads, parse_body, body, route.body, route.path)
        model = self._models.find(fields.asked_model)
        record_of(request.scope).model = model.name
        with model.traffic.places(1):
            service = await model.open_service(request.scope.get("state", {}).get("key_name", ""))
            return await in_thread(threads, _answer, route, service, fields)


def asked_model(request: Request) -> str:
    """Of a GET."""
    return request.path_params.get("model") or request.query_params.get("model", "")


def _answer(route: Route, service: Service, fields: ModelRequest) -> Response:
    result = route.handle(service, fields)
    return result if isinstance(result, Response) else json_response(result)
