"""The operations on the CPU, by the C++ kernels in kernels/cpu."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ktray import _native
from ktray.messages.generation import Sampling
from ktray.ops.base import Matrix
from ktray.ops.routing import Routing
from ktray.weights.weight import Weight


@dataclass(frozen=True)
class _Replay:
    program: _native.Program
    result: Tensor
    held: list[object]  # everything whose address the program knows

    def __call__(self) -> Tensor:
        self.program.replay()
        return self.result


class CpuOps:
    """Implements `Ops` with one thread for each of `cpus`, counting the caller's."""

    device = torch.device("cpu")

    def __init__(self, cpus: Sequence[int], shares_cores: bool) -> None:
        self.isa = _native.current_isa()
        self.pool = _native.Pool(list(cpus), shares_cores)
        self._linear = _native.Linear(self.pool)
        self._held: list[object] | None = None

    def load(self, weight: Weight) -> Matrix:
        with warnings.catch_warnings():
            # torch has no read-only tensors, and nothing writes to this one.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            data = torch.from_numpy(weight.data)
        return Matrix(weight.type, data, *weight.shape[-2:])

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        out = self.empty(tokens.shape[0], table.columns)
        _native.embed(self.pool, self._matrix(table), self.address(tokens, torch.int32), scale, self.view(out))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = self.empty(*x.shape)
        _native.rms_norm(self.pool, self.view(x), self.address(weight), eps, self.view(out))
        return out

    def linear(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        out = self.empty(x.shape[0], sum(weight.rows for weight in weights))
        self._linear.run(self.view(x), [self._matrix(weight) for weight in weights], self.view(out))
        return out

    def norm_linear(self, x: Tensor, norm: Tensor, eps: float, weights: Sequence[Matrix]) -> Tensor:
        return self.linear(self.rms_norm(x, norm, eps), weights)

    def linear_add(self, x: Tensor, weight: Matrix, residual: Tensor, scale: float) -> None:
        self._linear.run(self.view(x), [self._matrix(weight)], self.view(residual), scale)

    def swiglu_linear_add(
        self, x: Tensor, openness: Tensor | None, weight: Matrix, residual: Tensor, scale: float
    ) -> None:
        inner = self.empty(x.shape[0], x.shape[1] // 2)
        _native.swiglu(self.pool, self.view(x), self.address(openness), self.view(inner))
        self.linear_add(inner, weight, residual, scale)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        heads = weight.data.shape[0]
        out = self.empty(x.shape[0], heads, weight.rows)
        self._linear.run(self.view(x), [self._matrix(weight, head) for head in range(heads)], self.view(out))
        return out

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        _native.add_bias(self.pool, self.view(x), self.address(bias))

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        ids = self.empty(logits.shape[0], routing.top_k, dtype=torch.int32)
        weights = self.empty(logits.shape[0], routing.top_k)
        rule = _native.Routing(
            routing.top_k,
            routing.sigmoid,
            routing.normalise,
            routing.scale,
            routing.groups,
            routing.top_groups,
            routing.group_terms,
        )
        _native.route(
            self.pool,
            self.view(logits),
            self.address(bias),
            rule,
            self.address(ids, torch.int32),
            self.address(weights),
        )
        return ids, weights

    def norm_route(
        self, x: Tensor, norm: Tensor, eps: float, router: Matrix, bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        normalised = self.rms_norm(x, norm, eps)
        return normalised, *self.route(self.linear(normalised, [router]), bias, routing)

    def sample(self, logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        draws = [
            _native.Draw(rule.temperature, min(rule.top_k, logits.shape[1]), rule.top_p, rule.seed, position)
            for rule, position in zip(sampling, positions, strict=True)
        ]
        return torch.tensor(_native.sample(self.pool, self.view(logits), draws), dtype=torch.int32)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        program = _native.Program()
        program.start_recording()
        self._held = [self, run]
        try:
            return _Replay(program, run(), self._held)
        finally:
            self._held = None
            program.stop_recording()

    # The rest is for other callers of native kernels, such as attention, as well as for the methods above.

    def hold(self, owner: object) -> None:
        """Keep `owner` alive for as long as the capture in progress, if there is one, can be replayed."""
        if self._held is not None:
            self._held.append(owner)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A held tensor for a kernel to fill."""
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.hold(tensor)
        return tensor

    def view(self, x: Tensor) -> _native.View:
        """Hold and describe [T, columns] or [T, heads, columns]."""
        shape, strides = x.shape, x.stride()
        if x.dtype != torch.float32 or (strides[-1] != 1 and shape[-1] > 1):
            raise ValueError(f"activations must be float32 in contiguous rows, not {x.dtype} by {strides}")
        self.hold(x)
        heads = shape[1] if len(shape) == 3 else 1
        return _native.View(x.data_ptr(), shape[0], heads, shape[-1], strides[0], strides[-2])

    def address(self, tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
        """Hold a contiguous tensor and return its address, or 0 for None."""
        if tensor is None:
            return 0
        if tensor.dtype != dtype or not tensor.is_contiguous():
            raise ValueError(f"expected contiguous {dtype}, not {tensor.dtype} by {tensor.stride()}")
        self.hold(tensor)
        return tensor.data_ptr()

    def _matrix(self, weight: Matrix, head: int = 0) -> _native.Matrix:
        self.hold(weight)
        strides = weight.data.stride()
        address = weight.data.data_ptr() + head * strides[0]
        return _native.Matrix(weight.type.id, address, strides[-2], weight.rows, weight.columns)
