"""`Ops` on an NVIDIA GPU, by the kernels in kernels/gpu."""

import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.messages.generation import Sampling
from ktray.ops import cuda_sample
from ktray.ops.base import Matrix
from ktray.ops.cuda_graphs import Graphs
from ktray.ops.cuda_linear import multiply, type_kernels
from ktray.ops.nvrtc import Kernel, load_all
from ktray.ops.routing import Routing, check_gpu_routing
from ktray.weights.quant import F32, QuantType
from ktray.weights.weight import Weight

_RMS_NORM = Kernel("rows.cu", "ktray::rms_norm")
_ADD_BIAS = Kernel("rows.cu", "ktray::add_bias")
_SWIGLU = Kernel("rows.cu", "ktray::swiglu")
_ROUTE = Kernel("route.cu", "ktray::route")
_COPY_BYTES = 16 << 20


def kernels_for(types: Iterable[QuantType]) -> list[Kernel]:
    """What a model with weights of these types may launch. Routers are F32 whatever a file holds."""
    typed = [kernel for quant in {F32, *types} for kernel in type_kernels(quant).all()]
    return [cuda_sample.SAMPLE, _RMS_NORM, _ADD_BIAS, _SWIGLU, _ROUTE, *typed]


class CudaOps:
    """Uses the first visible GPU. `hopper=False` or KTRAY_HOPPER=0 makes an H100 run what older cards run."""

    def __init__(self, hopper: bool = True) -> None:
        major, _ = torch.cuda.get_device_capability(0)
        self.device = torch.device("cuda", 0)
        self.hopper = hopper and major == 9 and os.environ.get("KTRAY_HOPPER") != "0"
        self._graphs = Graphs()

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
        out = self._empty(len(x), sum(weight.rows for weight in weights))
        multiply(x, weights, out, 1.0, accumulate=False)
        return out

    def linear_add(self, x: Tensor, weight: Matrix, residual: Tensor, scale: float) -> None:
        multiply(x, [weight], residual, scale, accumulate=True)

    def head_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        out = self._empty(*x.shape[:2], weight.rows)
        multiply(x, [weight], out, 1.0, accumulate=False)
        return out

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        tokens, columns = x.shape
        _ADD_BIAS((tokens, -(-columns // 256)), 256, x, x.stride(0), bias, columns)

    def swiglu(self, x: Tensor, openness: Tensor | None = None) -> Tensor:
        tokens, columns = x.shape[0], x.shape[1] // 2
        out = self._empty(tokens, columns)
        _SWIGLU((tokens, -(-columns // 256)), 256, out, x, x.stride(0), openness, columns)
        return out

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        check_gpu_routing(routing)
        chosen = self._empty(len(logits), routing.top_k, dtype=torch.int32)
        weights = self._empty(len(logits), routing.top_k)
        _ROUTE(
            len(logits),
            _whole_warps(routing.experts),
            chosen,
            weights,
            logits,
            logits.stride(0),
            bias,
            routing.experts,
            routing.top_k,
            routing.sigmoid,
            routing.normalise,
            float(routing.scale),
            routing.groups,
            routing.top_groups,
            routing.group_terms,
        )
        return chosen, weights

    def sample(self, logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
        return cuda_sample.sample(logits, sampling, positions)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.capture(run)

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def _whole_warps(threads: float) -> int:
    return int(-(-threads // 32)) * 32
