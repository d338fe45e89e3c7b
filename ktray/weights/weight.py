"""A tensor as a file stores it."""

from dataclasses import dataclass

import gguf
import numpy as np

from ktray.weights.quant import F32, QuantType


@dataclass(frozen=True)
class Weight:
    """`data` is uint8 [..., rows, row bytes], usually a read-only view of a mapped file.

    Rows are contiguous, but the other strides are free and the address has no particular alignment.
    """

    type: QuantType
    data: np.ndarray

    @classmethod
    def from_floats(cls, values: np.ndarray) -> "Weight":
        return cls(F32, np.ascontiguousarray(values, np.float32).view(np.uint8))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.data.shape[-1] // self.type.block_bytes * self.type.block_size)

    def __getitem__(self, index: int | slice | tuple[slice, ...]) -> "Weight":
        """Index the leading dimensions."""
        return Weight(self.type, self.data[index])

    def columns(self, start: int, stop: int) -> "Weight":
        """Both ends must fall between blocks."""
        return Weight(self.type, self.data[..., self.type.row_bytes(start) : self.type.row_bytes(stop)])

    def to_floats(self) -> np.ndarray:
        """A float32 copy. Meant for small tensors."""
        return np.array(gguf.dequantize(np.ascontiguousarray(self.data), gguf.GGMLQuantizationType(self.type.id)))
