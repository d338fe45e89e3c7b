"""A tensor as a file stores it."""

import functools
from dataclasses import dataclass

import gguf
import numpy as np

from ktray.weights.quant import F16, F32, FP8, QuantType

Index = int | slice | tuple[slice, ...]


@dataclass(frozen=True)
class Weight:
    """`data` is uint8 [..., rows, row bytes], usually a read-only view of a mapped file.

    Rows are contiguous, but the other strides are free and the address has no particular alignment.
    """

    type: QuantType
    data: np.ndarray

    @classmethod
    def from_floats(cls, values: np.ndarray, type: QuantType = F32) -> "Weight":
        """`type` is F32 or F16."""
        return cls(type, np.ascontiguousarray(values, {F32: np.float32, F16: np.float16}[type]).view(np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] // self.type.block_bytes * self.type.block_size)

    @property
    def nbytes(self) -> int:
        """In memory, once loaded."""
        return self.data.size

    @property
    def usable_in_place(self) -> bool:
        """Whether the CPU's kernels can read it where it lies."""
        return True

    def stored(self) -> tuple[np.ndarray, ...]:
        """The arrays that loading it reads."""
        return (self.data,)

    def __getitem__(self, index: Index) -> "Weight":
        """Index the leading dimensions."""
        return Weight(self.type, self.data[index])

    def columns(self, start: int, stop: int) -> "Weight":
        """Both ends must fall between blocks."""
        return Weight(self.type, self.data[..., self.type.row_bytes(start) : self.type.row_bytes(stop)])

    def split_rows(self, parts: int) -> "Weight":
        """[rows, columns] -> [parts, rows / parts, columns]."""
        return Weight(self.type, self.data.reshape(parts, -1, self.data.shape[-1]))

    def copy_to(self, memory: np.ndarray) -> "Weight":
        """`memory` is uint8 [nbytes]."""
        data = memory.reshape(self.data.shape)
        data[...] = self.data
        return Weight(self.type, data)

    def transposed(self) -> "Weight":
        """A copy with the last two dimensions swapped. Only for float types."""
        elements = self.data.view(f"u{self.type.block_bytes}")
        return Weight(self.type, np.ascontiguousarray(elements.swapaxes(-1, -2)).view(np.uint8))

    def to_floats(self) -> np.ndarray:
        """A float32 copy. Meant for small tensors."""
        data = np.ascontiguousarray(self.data)
        if self.type == FP8:
            blocks = data.reshape(-1, FP8.block_bytes)
            return (_e4m3_values()[blocks[:, : FP8.block_size]] * blocks.view(np.float32)[:, -1:]).reshape(self.shape)
        return np.array(gguf.dequantize(data, gguf.GGMLQuantizationType(self.type.id)))


class CopiedWeight(Weight):
    """A weight that kernels cannot read as its file stores it. A subclass defines `copy_to`, `nbytes` and `shape`."""

    @functools.cached_property
    def data(self) -> np.ndarray:
        """A copy, which lives as long as this object."""
        return self.copy_to(np.empty(self.nbytes, np.uint8)).data

    @property
    def usable_in_place(self) -> bool:
        return False


def _e4m3_values() -> np.ndarray:
    """By code: a sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)
