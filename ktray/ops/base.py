"""What a device must compute, apart from attention.

Activations are float32 tensors on the device. Their last dimension is contiguous and the other strides are
multiples of four, so a slice of columns is a valid input. Results are new contiguous tensors.
`linear_add` and `head_linear` also take what the device's attention returns, which may be float16.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ktray.messages.generation import Sampling
from ktray.ops.routing import Routing
from ktray.weights.quant import QuantType
from ktray.weights.weight import Weight


@dataclass(frozen=True)
class Matrix:
    """A weight where a device can read it, still in its stored type."""

    type: QuantType
    data: Tensor  # uint8 [rows, row bytes] or [heads, rows, row bytes]
    rows: int
    columns: int


class Ops(Protocol):
    device: torch.device

    def load(self, weight: Weight) -> Matrix:
        """The CPU reads `weight` in place; a GPU gets a copy."""

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        """int32 [T] -> those rows of `table` times `scale`, [T, columns]. `tokens` may be in pinned memory."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """[T, D] -> [T, D]."""

    def linear(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        """[T, columns] -> the products with each weight side by side, [T, sum of rows]. Types may differ.

        An F32 weight is multiplied in float32 throughout, which the router relies on.
        """

    def norm_linear(self, x: Tensor, norm: Tensor, eps: float, weights: Sequence[Matrix]) -> Tensor:
        """`linear` of `rms_norm`."""

    def linear_add(self, x: Tensor, weight: Matrix, residual: Tensor, scale: float) -> None:
        """Add `scale` times the product to `residual`, [T, rows]."""

    def swiglu_linear_add(
        self, x: Tensor, openness: Tensor | None, weight: Matrix, residual: Tensor, scale: float
    ) -> None:
        """`linear_add` of silu(gate) * up, times the sigmoid of a contiguous [T, 1] if given.

        `x` is [T, 2 columns], the gate first.
        """

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """[T, heads, columns] -> [T, heads, rows], each head by its own matrix."""

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        """Add [D] to every row of [T, D]."""

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """[T, experts] -> distinct int32 expert numbers and their weights, both [T, top_k], best first.

        The numbers are in range whatever the logits hold, NaN included.
        """

    def norm_route(
        self, x: Tensor, norm: Tensor, eps: float, router: Matrix, bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`rms_norm` of the residual stream, and `route` of its product with an F32 `router`."""

    def sample(self, logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        """[B, vocabulary] -> int32 [B], a token for each row by the rule in kernels/sampling.h.

        A token is in range whatever the logits hold. Not for use inside `capture`.
        """

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Record the kernels that `run` launches, without running them, and return a function to replay them.

        A replay runs no Python, reads its inputs from the same addresses and fills the same result tensor,
        which is valid until the next replay of any capture. `run` may use this interface, an attention back
        end, an expert client and views of tensors, but no other torch operation. It has been called once
        outside a capture before, so every kernel that it needs is loaded.
        """
