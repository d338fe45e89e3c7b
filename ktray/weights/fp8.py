"""FP8 as safetensors hold it: a tensor of E4M3 codes, and one of scales that multiply them.

There is a scale for the whole matrix, for each row, for each run of 128 in a row, or for each 128 x 128 block.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ktray.weights.quant import FP8
from ktray.weights.weight import CopiedWeight, Index, Weight

BLOCK = FP8.block_size


@dataclass(frozen=True)
class Fp8Codes:
    """Half of a weight. Its scales may be in another file."""

    codes: np.ndarray  # uint8 [..., rows, columns]

    def objection_to(self, scales: Weight) -> str:
        """Why these two do not make a weight; empty if they do."""
        shape = self.codes.shape
        if len(shape) < 2 or not self.codes.size:
            return f"is FP8 with shape {shape}; ktray reads only matrices as FP8"
        if self._rows_per_scale(scales) is None:
            return (
                f"has shape {shape} and scales of shape {scales.shape}; ktray needs a scale for the whole matrix, "
                f"for each row, or for each block of 1 x {BLOCK} or {BLOCK} x {BLOCK}"
            )
        return ""

    def scaled_by(self, scales: Weight) -> Weight:
        rows_per_scale = self._rows_per_scale(scales)
        assert rows_per_scale
        row_bytes = scales.type.row_bytes(self._grid(scales)[-1])
        table = Weight(scales.type, scales.data.reshape(-1, row_bytes))
        return ScaledFp8Weight(self.codes, table, _scale_rows(self.codes.shape[:-1], rows_per_scale))

    def _grid(self, scales: Weight) -> tuple[int, ...]:
        """The scales' shape, with the dimensions of size 1 that some files leave off its end."""
        return scales.shape + (1,) * (self.codes.ndim - len(scales.shape))

    def _rows_per_scale(self, scales: Weight) -> int | None:
        *matrices, rows, columns = self.codes.shape
        runs = math.ceil(columns / BLOCK)
        layouts = {(1, 1): rows, (rows, 1): 1, (rows, runs): 1, (math.ceil(rows / BLOCK), runs): BLOCK}
        return {(*matrices, *grid): step for grid, step in layouts.items()}.get(self._grid(scales))


class ScaledFp8Weight(CopiedWeight):
    """Of type FP8 once loaded. Slicing it reads nothing; `data` and `copy_to` interleave codes and scales.

    Where its rows are not whole blocks, the copy's are filled up with zeros.
    """

    type = FP8

    def __init__(self, codes: np.ndarray, scales: Weight, scale_rows: np.ndarray) -> None:
        """`scale_rows` [..., rows] gives each row of `codes` its row of `scales` [any, 1 or columns / 128]."""
        self._codes, self._scales, self._scale_rows = codes, scales, scale_rows

    @property
    def shape(self) -> tuple[int, ...]:
        return self._codes.shape

    @property
    def nbytes(self) -> int:
        return self._scale_rows.size * math.ceil(self.shape[-1] / BLOCK) * FP8.block_bytes

    def stored(self) -> tuple[np.ndarray, ...]:
        return self._codes, self._scales.data

    def __getitem__(self, index: Index) -> Weight:
        return ScaledFp8Weight(self._codes[index], self._scales, self._scale_rows[index])

    def columns(self, start: int, stop: int) -> Weight:
        scales = self._scales if self._scales.shape[-1] == 1 else self._scales.columns(start // BLOCK, stop // BLOCK)
        return ScaledFp8Weight(self._codes[..., start:stop], scales, self._scale_rows)

    def split_rows(self, parts: int) -> Weight:
        codes = self._codes.reshape(parts, -1, self.shape[-1])
        return ScaledFp8Weight(codes, self._scales, self._scale_rows.reshape(parts, -1))

    def copy_to(self, memory: np.ndarray) -> Weight:
        *leading, columns = self.shape
        count = math.ceil(columns / BLOCK)
        blocks = memory.reshape(*leading, count, FP8.block_bytes)
        if blocks.size:
            codes = self._codes
            if missing := -columns % BLOCK:
                codes = np.concatenate([codes, np.zeros((*leading, missing), np.uint8)], axis=-1)
            first, last = self._scale_rows.min(), self._scale_rows.max()
            blocks[..., :BLOCK] = codes.reshape(*leading, count, BLOCK)
            blocks.view(np.float32)[..., -1] = self._scales[first : last + 1].to_floats()[self._scale_rows - first]
        return Weight(FP8, memory.reshape(*leading, count * FP8.block_bytes))


@functools.lru_cache(maxsize=32)
def _scale_rows(shape: tuple[int, ...], rows_per_scale: int) -> np.ndarray:
    """Shared, since tens of thousands of experts have the same shape."""
    *matrices, rows = shape
    firsts = np.arange(math.prod(matrices), dtype=np.int32) * math.ceil(rows / rows_per_scale)
    return firsts.reshape(*matrices, 1) + np.arange(rows, dtype=np.int32) // rows_per_scale
