"""Block-scaled FP8 as safetensors hold it: a tensor of E4M3 codes, and one with a scale for each 128 x 128 block."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ktray.weights.quant import FP8
from ktray.weights.weight import Index, Weight

BLOCK = FP8.block_size


@dataclass(frozen=True)
class Fp8Codes:
    """Half of a weight. Its scales may be in another file."""

    codes: np.ndarray  # uint8 [..., rows, columns]

    def objection_to(self, scales: Weight) -> str:
        """Why these two do not make a weight; empty if they do."""
        shape = self.codes.shape
        if len(shape) < 2 or shape[-1] % BLOCK:
            return f"is FP8 with shape {shape}; ktray needs a matrix with a multiple of {BLOCK} columns"
        wanted = (*shape[:-2], math.ceil(shape[-2] / BLOCK), shape[-1] // BLOCK)
        if scales.shape != wanted:
            return f"has scales of shape {scales.shape}, but one for each {BLOCK} x {BLOCK} block makes {wanted}"
        return ""


class BlockScaledWeight(Weight):
    """Of type FP8 once loaded. Slicing it reads nothing; `data` and `copy_to` interleave codes and scales."""

    type = FP8

    def __init__(self, codes: np.ndarray, scales: Weight, scale_rows: np.ndarray) -> None:
        """`scale_rows` [..., rows] gives the row of `scales` [any, columns / 128] for each row of `codes`."""
        self._codes, self._scales, self._scale_rows = codes, scales, scale_rows

    @classmethod
    def of(cls, stored: Fp8Codes, scales: Weight) -> "BlockScaledWeight":
        if scales.data.ndim > 2:
            scales = Weight(scales.type, scales.data.reshape(-1, scales.data.shape[-1]))
        return cls(stored.codes, scales, _scale_rows(stored.codes.shape[:-1]))

    @functools.cached_property
    def data(self) -> np.ndarray:
        """A copy, which lives as long as this object."""
        return self.copy_to(np.empty(self.nbytes, np.uint8)).data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    @property
    def nbytes(self) -> int:
        return FP8.row_bytes(self._codes.size)

    @property
    def usable_in_place(self) -> bool:
        return False

    def stored(self) -> tuple[np.ndarray, ...]:
        return self._codes, self._scales.data

    def __getitem__(self, index: Index) -> Weight:
        return BlockScaledWeight(self._codes[index], self._scales, self._scale_rows[index])

    def columns(self, start: int, stop: int) -> Weight:
        scales = self._scales.columns(start // BLOCK, stop // BLOCK)
        return BlockScaledWeight(self._codes[..., start:stop], scales, self._scale_rows)

    def split_rows(self, parts: int) -> Weight:
        codes = self._codes.reshape(parts, -1, self.shape[-1])
        return BlockScaledWeight(codes, self._scales, self._scale_rows.reshape(parts, -1))

    def copy_to(self, memory: np.ndarray) -> Weight:
        *leading, columns = self.shape
        blocks = memory.reshape(*leading, columns // BLOCK, FP8.block_bytes)
        if blocks.size:
            first, last = self._scale_rows.min(), self._scale_rows.max()
            blocks[..., :BLOCK] = self._codes.reshape(*leading, -1, BLOCK)
            blocks.view(np.float32)[..., -1] = self._scales[first : last + 1].to_floats()[self._scale_rows - first]
        return Weight(FP8, memory.reshape(*leading, FP8.row_bytes(columns)))


@functools.lru_cache(maxsize=32)
def _scale_rows(shape: tuple[int, ...]) -> np.ndarray:
    """Shared, since tens of thousands of experts have the same shape."""
    *matrices, rows = shape
    firsts = np.arange(math.prod(matrices), dtype=np.int32) * math.ceil(rows / BLOCK)
    return firsts.reshape(*matrices, 1) + np.arange(rows, dtype=np.int32) // BLOCK
