"""A weight file, mapped read-only."""

import contextlib
import math
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ktray.errors import ModelError
from ktray.weights.quant import QuantType
from ktray.weights.weight import Weight


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size == 0:
                    raise ModelError(f"{path} is empty")
                self.mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        self._bytes = np.frombuffer(self.mapping, np.uint8)

    def weight(self, name: str, type: QuantType, shape: Sequence[int], offset: int) -> Weight:
        if min(shape) < 1 or offset < 0:
            raise ModelError(f"{self.path}: tensor {name} has shape {tuple(shape)} at byte {offset}; it is damaged")
        if shape[-1] % type.block_size:
            raise ModelError(f"{self.path}: rows of tensor {name} are not whole {type.name} blocks")
        byte_shape = (*shape[:-1], type.row_bytes(shape[-1]))
        end = offset + math.prod(byte_shape)
        if end > len(self._bytes):
            raise ModelError(
                f"{self.path} is truncated: tensor {name} ends at byte {end:,}, the file at {len(self._bytes):,}"
            )
        return Weight(type, self._bytes[offset:end].reshape(byte_shape))

    def drop_pages(self, view: np.ndarray) -> None:
        """Unmap the pages under `view`, if it is of this file, and let the page cache forget them."""
        start, end = (address - self._bytes.ctypes.data for address in byte_bounds(view))
        if not 0 <= start < end <= len(self._bytes):
            return
        start -= start % mmap.PAGESIZE
        self.mapping.madvise(mmap.MADV_DONTNEED, start, end - start)
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
