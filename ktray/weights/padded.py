"""A matrix that is made larger with zeros, so that its rows, or those of the matrix after it, are whole blocks."""

import numpy as np

from ktray.weights.quant import QuantType
from ktray.weights.weight import CopiedWeight, Weight


class PaddedWeight(CopiedWeight):
    """Nothing is read until it is copied. Zero bytes decode to zeros in every type."""

    def __init__(self, weight: Weight, rows: int, columns: int) -> None:
        self._weight, self._shape = weight, (rows, columns)

    @property
    def type(self) -> QuantType:  # type: ignore[override]
        return self._weight.type

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self._shape[0] * self.type.row_bytes(self._shape[1])

    def stored(self) -> tuple[np.ndarray, ...]:
        return self._weight.stored()

    def copy_to(self, memory: np.ndarray) -> Weight:
        """The weight's own copy must already have all the columns, as that of FP8 does."""
        self._weight.copy_to(memory[: self._weight.nbytes])
        memory[self._weight.nbytes :] = 0
        return Weight(self.type, memory.reshape(self._shape[0], -1))
