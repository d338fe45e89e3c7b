"""The page at /: static files that need no build step and no other host."""

from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {
    "/" if file.name == "index.html" else f"/page/{file.name}": file
    for file in Path(__file__).parent.iterdir()
    if file.suffix in _TYPES
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def add_routes(app: Starlette) -> None:
    for path, file in FILES.items():
        app.add_route(path, partial(_serve, file.read_bytes(), _TYPES[file.suffix]), ["GET"], name=path)


async def _serve(content: bytes, media_type: str, _: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)
