"""Takes a request to its model and to its protocol's handler."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import Request
from starlette.responses import Response

from ktray.api.body import ModelRequest, parse_body
from ktray.api.endpoint import json_response
from ktray.api.ledger import record_of
from ktray.api.models import Models
from ktray.api.routes import Lookup, Route
from ktray.api.service import Service
from ktray.api.traffic import Limit
from ktray.api.uploads import Uploads

# The threads for bodies of more than so many bytes. A request waits only for others of about its own size, and the
# usual threads are left to small ones and to finished answers.
_THREADS_BY_SIZE = {1 << 20: ThreadPoolExecutor(2), 32 << 10: ThreadPoolExecutor(2)}
_GRAMMAR_THREADS = ThreadPoolExecutor(2)


class Dispatcher:
    def __init__(self, models: Models) -> None:
        self._models, self._uploads = models, Uploads()
        # Until a body is parsed, its model is unknown, and so is its queue.
        self._parsing = Limit(sum(model.traffic.capacity for model in models), "bodies waiting to be parsed")

    async def get(self, route: Lookup, request: Request) -> Response:
        return json_response(await route.handle(self._models, asked_model(request)))

    async def post(self, route: Route, request: Request) -> Response:
        in_thread = asyncio.get_running_loop().run_in_executor
        async with self._uploads.body_of(request) as body:
            threads = next((threads for size, threads in _THREADS_BY_SIZE.items() if len(body) > size), None)
            with self._parsing.places(1):
                fields = await in_thread(threads, parse_body, body, route.body, route.path)
            model = self._models.find(fields.asked_model)
            record_of(request.scope).model = model.name
            with model.traffic.places(1):
                service = await model.open_service(request.scope.get("state", {}).get("key_name", ""))
                threads = _GRAMMAR_THREADS if fields.has_own_grammar else threads
                return await in_thread(threads, _answer, route, service, fields)


def asked_model(request: Request) -> str:
    """Of a GET."""
    return request.path_params.get("model") or request.query_params.get("model", "")


def _answer(route: Route, service: Service, fields: ModelRequest) -> Response:
    try:
        result = route.handle(service, fields)
    except Exception:
        raise
    except BaseException as panic:  # a Rust library's, which would pass every handler and have Serve send its text
        raise RuntimeError("a library panicked") from panic
    return result if isinstance(result, Response) else json_response(result)
