"""A weight file, mapped read-only."""

import ctypes
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ktray.errors import ModelError
from ktray.weights.impostors import START_BYTES, refuse_impostor
from ktray.weights.quant import QuantType
from ktray.weights.weight import Weight

# Before Python 3.13, `mmap.mmap` keeps its file open, and some models have more shards than a process may have files.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class MappedFile:
    """Stays mapped as long as any view of it lives, and holds no file descriptor. `np.asarray` gives its bytes."""

    def __init__(self, path: Path, address: int, size: int) -> None:
        self.path, self.address, self._size = path, address, size
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        unmap = weakref.finalize(self, _libc.munmap, address, size)
        unmap.atexit = False  # other threads may still be reading it then

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            with path.open("rb", buffering=0) as file:
                refuse_impostor(path, os.pread(file.fileno(), START_BYTES, 0))
                size = os.fstat(file.fileno()).st_size
                address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        if address == -1:
            raise ModelError(f"cannot map {path} into memory: {os.strerror(ctypes.get_errno())}")
        return cls(path, address, size)

    @classmethod
    def under(cls, view: np.ndarray) -> Self | None:
        """The file that `view` is a view of, if any."""
        owner: object = view
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return owner if isinstance(owner, cls) else None

    def __len__(self) -> int:
        return self._size

    def view(self, shape: Sequence[int], offset: int) -> np.ndarray:
        """Its bytes from `offset` on, as uint8 of this shape."""
        return np.ndarray(shape, np.uint8, np.asarray(self), offset)

    def release_pages(self, start: int, end: int) -> None:
        """Takes them out of this process until they are next read. `start` is on a page."""
        _libc.madvise(self.address + start, end - start, mmap.MADV_DONTNEED)

    def check_holds(self, name: str, end: int) -> None:
        if end > self._size:
            raise ModelError(
                f"{self.path} is truncated: tensor {name} ends at byte {end:,}, the file at {len(self):,}; "
                "download it again"
            )

    def weight(self, name: str, type: QuantType, shape: Sequence[int], offset: int) -> Weight:
        if shape[-1] % type.block_size:
            raise ModelError(f"{self.path}: rows of tensor {name} are not whole {type.name} blocks")
        byte_shape = (*shape[:-1], type.row_bytes(shape[-1]))
        self.check_holds(name, offset + math.prod(byte_shape))
        return Weight(type, self.view(byte_shape, offset))
