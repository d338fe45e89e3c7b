"""`Ops` on an NVIDIA GPU, by the kernels in kernels/gpu."""

import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.messages.generation import Sampling
from ktray.ops import cuda_route, cuda_sample
from ktray.ops.base import Matrix
from ktray.ops.cuda_graphs import Graphs
from ktray.ops.cuda_inputs import PACK, Activations, Norm
from ktray.ops.cuda_linear import multiply
from ktray.ops.cuda_types import type_kernels
from ktray.ops.nvrtc import Kernel, load_all
from ktray.ops.routing import Routing
from ktray.weights.quant import F32, QuantType
from ktray.weights.weight import Weight

_RMS_NORM = Kernel("rows.cu", "ktray::rms_norm", overlaps=True)
_ADD_BIAS = Kernel("rows.cu", "ktray::add_bias", overlaps=True)
_COPY_BYTES = 16 << 20


def kernels_for(types: Iterable[QuantType]) -> list[Kernel]:
    """What a model with weights of these types may launch. Routers are F32 whatever a file holds."""
    typed = [type_kernels(quant) for quant in {F32, *types}]
    shared = [cuda_sample.SAMPLE, _RMS_NORM, _ADD_BIAS, PACK, *cuda_route.KERNELS]
    return [*shared, *(kernel for each in typed for kernel in (each.embed, *each.products()))]


class CudaOps:
    """Uses the first visible GPU. `hopper=False` or KTRAY_HOPPER=0 makes an H100 run what older cards run."""

    def __init__(self, hopper: bool = True) -> None:
        major, _ = torch.cuda.get_device_capability(0)
        self.device = torch.device("cuda", 0)
        self.hopper = hopper and major == 9 and os.environ.get("KTRAY_HOPPER") != "0"
        self._graphs = Graphs(overlap=self.hopper)
        self._arrivals = torch.zeros(cuda_route.MAX_FUSED_TOKENS, dtype=torch.int32, device=self.device)

    def prepare(self, types: Iterable[QuantType]) -> None:
        """Compile and load every kernel, so that none fails or stalls after the weights are read."""
        load_all(kernels_for(types))

    def load(self, weight: Weight) -> Matrix:
        source = weight.data
        data = self._empty(*source.shape, dtype=torch.uint8)
        # Torch takes only writable arrays; copying in pieces bounds the host memory that this needs.
        step = max(1, _COPY_BYTES // source[0].size)
        for first in range(0, len(source), step):
            data[first : first + step].copy_(torch.from_numpy(np.array(source[first : first + step], order="C")))
        return Matrix(weight.type, data, *weight.shape[-2:])

    def embed(self, table: Matrix, tokens: Tensor, scale: float) -> Tensor:
        out = self._empty(len(tokens), table.columns)
        kernel = type_kernels(table.type).embed
        kernel(len(tokens), 128, out, table.data, tokens, table.columns, table.data.stride(0), float(scale))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        tokens, columns = x.shape
        out = self._empty(tokens, columns)
        _RMS_NORM(tokens, min(1024, _whole_warps(columns / 4)), out, x, x.stride(0), weight, columns, float(eps))
        return out

    def linear(self, x: Tensor, weights: Sequence[Matrix]) -> Tensor:
        return self._linear(Activations(x), weights)

    def norm_linear(self, x: Tensor, norm: Tensor, eps: float, weights: Sequence[Matrix]) -> Tensor:
        return self._linear(Activations(x, Norm(norm, eps)), weights)

    def linear_add(self, x: Tensor, weight: Matrix, residual: Tensor, scale: float) -> None:
        multiply(Activations(x), [weight], residual, scale, accumulate=True)

    def swiglu_linear_add(
        self, x: Tensor, openness: Tensor | None, weight: Matrix, residual: Tensor, scale: float
    ) -> None:
        multiply(Activations(x, gated=True, openness=openness), [weight], residual, scale, accumulate=True)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        out = self._empty(*x.shape[:2], weight.rows)
        multiply(Activations(x), [weight], out, 1.0, accumulate=False)
        return out

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        tokens, columns = x.shape
        _ADD_BIAS((tokens, -(-columns // 256)), 256, x, x.stride(0), bias, columns)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        return cuda_route.route(logits, bias, routing)

    def norm_route(
        self, x: Tensor, norm: Tensor, eps: float, router: Matrix, bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor, Tensor]:
        if x.shape[0] <= cuda_route.MAX_FUSED_TOKENS:
            return cuda_route.norm_route(x, norm, eps, router, bias, routing, self._arrivals)
        normalised = self.rms_norm(x, norm, eps)
        return normalised, *self.route(self.linear(normalised, [router]), bias, routing)

    def sample(self, logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        return cuda_sample.sample(logits, sampling, positions)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.capture(run)

    def _linear(self, x: Activations, weights: Sequence[Matrix]) -> Tensor:
        out = self._empty(x.tokens, sum(weight.rows for weight in weights))
        multiply(x, weights, out, 1.0, accumulate=False)
        return out

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _whole_warps(threads: float) -> int:
    return int(-(-threads // 32)) * 32
