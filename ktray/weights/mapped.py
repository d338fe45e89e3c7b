"""A weight file, mapped read-only."""

import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ktray.errors import ModelError
from ktray.weights.impostors import START_BYTES, refuse_impostor
from ktray.weights.quant import QuantType
from ktray.weights.weight import Weight


class MappedFile(mmap.mmap):
    """Stays mapped as long as any view of it lives."""

    path: Path
    address: int

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with path.open("rb", buffering=0) as file:
                refuse_impostor(path, os.pread(file.fileno(), START_BYTES, 0))
                self = cls(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        self.path, self.address = path, np.frombuffer(self, np.uint8).ctypes.data
        return self

    @classmethod
    def under(cls, view: np.ndarray) -> Self | None:
        """The file that `view` is a view of, if any."""
        owner: object = view
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return owner if isinstance(owner, cls) else None

    def check_holds(self, name: str, end: int) -> None:
        if end > len(self):
            raise ModelError(
                f"{self.path} is truncated: tensor {name} ends at byte {end:,}, the file at {len(self):,}; "
                "download it again"
            )

    def weight(self, name: str, type: QuantType, shape: Sequence[int], offset: int) -> Weight:
        if shape[-1] % type.block_size:
            raise ModelError(f"{self.path}: rows of tensor {name} are not whole {type.name} blocks")
        byte_shape = (*shape[:-1], type.row_bytes(shape[-1]))
        self.check_holds(name, offset + math.prod(byte_shape))
        return Weight(type, np.ndarray(byte_shape, np.uint8, self, offset))
