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
Q4_0 = QuantType("Q4_0", 2, 32, 18)
Q4_1 = QuantType("Q4_1", 3, 32, 20)
Q5_0 = QuantType("Q5_0", 6, 32, 22)
Q5_1 = QuantType("Q5_1", 7, 32, 24)
Q8_0 = QuantType("Q8_0", 8, 32, 34)
Q2_K = QuantType("Q2_K", 10, 256, 84)
Q3_K = QuantType("Q3_K", 11, 256, 110)
Q4_K = QuantType("Q4_K", 12, 256, 144)
Q5_K = QuantType("Q5_K", 13, 256, 176)
Q6_K = QuantType("Q6_K", 14, 256, 210)
IQ1_S = QuantType("IQ1_S", 19, 256, 50)
IQ1_M = QuantType("IQ1_M", 29, 256, 56)
IQ2_XXS = QuantType("IQ2_XXS", 16, 256, 66)
IQ2_XS = QuantType("IQ2_XS", 17, 256, 74)
IQ2_S = QuantType("IQ2_S", 22, 256, 82)
IQ3_XXS = QuantType("IQ3_XXS", 18, 256, 98)
IQ3_S = QuantType("IQ3_S", 21, 256, 110)
IQ4_NL = QuantType("IQ4_NL", 20, 32, 18)
IQ4_XS = QuantType("IQ4_XS", 23, 256, 136)
MXFP4 = QuantType("MXFP4", 39, 32, 17)
# Block-scaled E4M3 from safetensors, with each run of 128 codes followed by a copy of its float32 scale.
# No GGUF has this type.
FP8 = QuantType("FP8", 1000, 128, 132)

# Every type above. Each has a decoder in kernels/cpu/types and one in kernels/gpu.
QUANT_TYPES = {name: value for name, value in vars().items() if isinstance(value, QuantType)}

# The kernels take rows whose length is a multiple of this, whatever the type.
COLUMN_MULTIPLE = 32
