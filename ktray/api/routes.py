"""How a protocol declares itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from ktray.api.body import Fields
from ktray.api.errors import ApiError
from ktray.api.service import Service

Json = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """A POST if it has a `body`, and else a GET."""

    path: str
    handle: Callable[[Service, Any], Response | Json]  # runs in a thread, and its docstring describes the route
    body: type[Fields] | None = None


@dataclass(frozen=True)
class Protocol:
    routes: Sequence[Route]
    error: Callable[[ApiError], Json]
