"""Describes the routes as OpenAPI. FastAPI cannot, since bodies are parsed outside its event loop."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from ktray.api.monitoring import OF_ONE_MODEL, PROBES
from ktray.api.routes import Json, Lookup, Route

_RESPONSES = {"200": {"description": "The answer"}, "default": {"description": "An error, in the protocol's own form"}}


def describe(routes: Sequence[Route | Lookup], own: Mapping[str, str | None]) -> Json:
    """`own` has a summary for each route of monitoring."""
    bodies = [route.body for route in routes if isinstance(route, Route)]
    schemas, shared = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths = {path: _get(path, summary, path in OF_ONE_MODEL) for path, summary in own.items()}
    for route in routes:
        path, summary = route.path.replace(":path", ""), route.handle.__doc__
        if isinstance(route, Route):
            body = {"required": True, "content": {"application/json": {"schema": schemas[route.body, "validation"]}}}
            paths[path] = {"post": {"summary": summary, "requestBody": body, "responses": _RESPONSES}}
        else:
            paths[path] = _get(path, summary, route.of_one_model)
    return {
        "openapi": "3.1.0",
        "info": {"title": "ktray", "version": version("ktray")},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }


def _get(path: str, summary: str | None, of_one_model: bool) -> Json:
    operation: Json = {"summary": summary, "responses": _RESPONSES}
    if of_one_model:
        place = {"in": "path", "required": True} if "{model}" in path else {"in": "query"}
        operation["parameters"] = [{"name": "model", **place, "schema": {"type": "string"}}]
    return {"get": operation | ({"security": []} if path in PROBES else {})}
