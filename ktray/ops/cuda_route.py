"""Launches the kernels that choose experts."""

import ctypes

import torch
from torch import Tensor

from ktray.ops.base import Matrix
from ktray.ops.cuda_linear import divide_up
from ktray.ops.nvrtc import Kernel
from ktray.ops.routing import Routing

# Beyond this, reading the router again for every token costs more than two further launches.
MAX_FUSED_TOKENS = 24

_ROUTE = Kernel("route.cu", "ktray::route", overlaps=True)
_NORM_ROUTE = Kernel("route.cu", "ktray::norm_route", overlaps=True)
KERNELS = (_ROUTE, _NORM_ROUTE)
_EXPERTS_PER_BLOCK = 2


class _Rule(ctypes.Structure):
    """See kernels/gpu/route.cu."""

    _fields_ = (
        ("bias", ctypes.c_void_p),
        *(
            (name, ctypes.c_int32)
            for name in ("experts", "top_k", "sigmoid", "normalise", "groups", "top_groups", "group_terms")
        ),
        ("scale", ctypes.c_float),
    )


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    chosen, weights = _results(logits, routing)
    _ROUTE(len(logits), _threads(routing), chosen, weights, logits, logits.stride(0), _rule(bias, routing))
    return chosen, weights


def norm_route(
    x: Tensor, norm: Tensor, eps: float, router: Matrix, bias: Tensor | None, routing: Routing, arrivals: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`arrivals` is an int32 zero for each token, and is left so."""
    tokens, columns = x.shape
    normalised, logits = x.new_empty(tokens, columns), x.new_empty(tokens, routing.experts)
    chosen, weights = _results(x, routing)
    _NORM_ROUTE(
        (divide_up(routing.experts, _EXPERTS_PER_BLOCK), tokens),
        max(_threads(routing), 512 if columns > 4096 else 256),
        *(normalised, chosen, weights, logits, arrivals),
        *(x, x.stride(0), norm, float(eps), router.data, columns, _rule(bias, routing)),
    )
    return normalised, chosen, weights


def _results(like: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    shape = like.shape[0], routing.top_k
    return like.new_empty(shape, dtype=torch.int32), like.new_empty(shape)


def _threads(routing: Routing) -> int:
    return 32 * divide_up(routing.experts, 32)


def _rule(bias: Tensor | None, routing: Routing) -> _Rule:
    return _Rule(
        None if bias is None else bias.data_ptr(),
        routing.experts,
        routing.top_k,
        routing.sigmoid,
        routing.normalise,
        routing.groups,
        routing.top_groups,
        routing.group_terms,
        routing.scale,
    )
