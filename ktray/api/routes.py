"""How a protocol declares itself. A handler's docstring describes its route."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from ktray.api.body import ModelRequest
from ktray.api.errors import ApiError
from ktray.api.models import Models
from ktray.api.service import Service

Json = dict[str, Any]


@dataclass(frozen=True)
class Route:
    """A POST, for the model that its body names."""

    path: str
    handle: Callable[[Service, Any], Response | Json]  # runs in a thread
    body: type[ModelRequest]


@dataclass(frozen=True)
class Lookup:
    """A GET. Its handler is given the name in the path's or the query's `model`, or an empty one."""

    path: str
    handle: Callable[[Models, str], Awaitable[Json]]
    of_one_model: bool = False


@dataclass(frozen=True)
class Protocol:
    routes: Sequence[Route | Lookup]
    error: Callable[[ApiError], Json]
