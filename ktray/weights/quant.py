"""The types that weights are stored in. A row of a matrix is a run of whole blocks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class QuantType:
    name: str
    id: int  # as in a GGUF header; the kernels know a type by this number
    block_size: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


F32 = QuantType("F32", 0, 1, 4)
F16 = QuantType("F16", 1, 1, 2)
BF16 = QuantType("BF16", 30, 1, 2)
Q8_0 = QuantType("Q8_0", 8, 32, 34)
Q4_K = QuantType("Q4_K", 12, 256, 144)
Q6_K = QuantType("Q6_K", 14, 256, 210)

QUANT_TYPES = {t.name: t for t in (F32, F16, BF16, Q8_0, Q4_K, Q6_K)}

# The kernels take rows whose length is a multiple of this, whatever the type.
COLUMN_MULTIPLE = 32
