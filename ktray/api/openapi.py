"""Describes the routes as OpenAPI. FastAPI cannot, since bodies are parsed outside its event loop."""

from collections.abc import Sequence
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from ktray.api.routes import Json, Route

_RESPONSES = {"200": {"description": "The answer"}, "default": {"description": "An error, in the protocol's own form"}}
_NAME = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def describe(routes: Sequence[Route], own: dict[str, str]) -> Json:
    """`own` has a summary for each further GET route."""
    bodies = [route.body for route in routes if route.body]
    schemas, shared = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {path: {"get": {"summary": summary, "responses": _RESPONSES}} for path, summary in own.items()}
    for route in routes:
        operation: Json = {"summary": route.handle.__doc__, "responses": _RESPONSES}
        if route.body:
            content = {"application/json": {"schema": schemas[route.body, "validation"]}}
            operation["requestBody"] = {"required": True, "content": content}
        if "{name:path}" in route.path:
            operation["parameters"] = [_NAME]
        paths[route.path.replace(":path", "")] = {"post" if route.body else "get": operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ktray", "version": version("ktray")},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }
