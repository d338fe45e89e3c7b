"""Slots for experts in GPU memory, and the layers whose experts fill them."""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ktray.experts.sources import SlotShape
from ktray.ops.base import Matrix
from ktray.ops.cuda_experts import ExpertBank


@dataclass
class HostLayer:
    """A layer whose experts are in host memory."""

    number: int
    row: int  # among a stage's such layers
    shape: SlotShape
    sources: np.ndarray = field(init=False)  # [experts, parts], once the shards have loaded
    in_file: bool = False  # rather than in the shards' copies
    pinned: bool = False


class Slots:
    """As many as fit into `memory`, which is bytes, up to `most`."""

    def __init__(self, memory: Tensor, shape: SlotShape, most: int) -> None:
        self.count = count = min(most, len(memory) // shape.size)
        self.targets = shape.targets(memory.data_ptr(), count)
        arrays = memory[: count * shape.size].split([count * matrix.size for matrix in shape.matrices])
        gate, up, *downs = (
            Matrix(matrix.type, array.view(count, matrix.rows, matrix.row_bytes), matrix.rows, matrix.columns)
            for matrix, array in zip(shape.matrices, arrays, strict=True)
        )
        self.bank = ExpertBank(gate, up, tuple(downs))
