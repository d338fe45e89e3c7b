"""Describes the activations of a product to the kernels, with the norm or the gate that comes before it."""

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor

from ktray.ops.nvrtc import Kernel

PACK = Kernel("rows.cu", "ktray::pack", overlaps=True)


class Inputs(ctypes.Structure):
    """See kernels/gpu/inputs.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("data", "norm", "openness")),
        *((name, ctypes.c_int64) for name in ("token_stride", "head_stride")),
        *((name, ctypes.c_int32) for name in ("halves", "up")),
        ("eps", ctypes.c_float),
    )


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Activations:
    """[T, columns] or [T, heads, columns]. With `gated`, silu(gate) * up of [T, 2 columns], as `Ops` describes."""

    def __init__(
        self, x: Tensor, norm: Norm | None = None, gated: bool = False, openness: Tensor | None = None
    ) -> None:
        self._x = x = x.clone() if x.data_ptr() % 16 else x
        shape, strides = x.shape, x.stride()
        self.tokens, self.columns = shape[0], shape[-1] // (1 + gated)
        self.heads, head_stride = (shape[1], strides[1]) if len(shape) == 3 else (1, 0)
        self._inputs = Inputs(
            x.data_ptr(),
            norm.weight.data_ptr() if norm else None,
            None if openness is None else openness.data_ptr(),
            strides[0],
            head_stride,
            x.dtype == torch.float16,
            self.columns * gated,
            norm.eps if norm else 0.0,
        )
        self._packed: dict[torch.dtype, tuple[Tensor, Inputs]] = {}

    def as_given(self) -> Inputs:
        return self._inputs

    def packed(self, dtype: torch.dtype) -> Inputs:
        """Evaluated and rounded to 16 bits for tensor cores, once however many products read it."""
        if dtype not in self._packed:
            heads, columns = self.heads, self.columns
            values = self._x.new_empty((self.tokens, heads * columns), dtype=dtype)
            PACK(self.tokens, 256, values, self._inputs, heads, columns, dtype == torch.float16)
            self._packed[dtype] = values, Inputs(values.data_ptr(), None, None, heads * columns, columns)
        return self._packed[dtype][1]
