"""A mailbox: a header and some arrays in a buffer that two processes map.

The buffer is usually an object in Ray's store. Ray calls those immutable, but on one node every holder maps
the same memory, and it stays in place through spilling and through the other side's death for as long as the
holder keeps its NumPy view. So a `Mailbox` owns that view, everything that hands its addresses to a thread or
a GPU owns the `Mailbox`, and a handshake proves that the memory really is shared.
"""

import ctypes
import math
import mmap
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ktray import _native

MailboxFailure = _native.MailboxFailure

PATIENCE = 10.0  # seconds without a heartbeat before a wait fails
_ARRAY_ALIGNMENT = 128


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return _round_up(math.prod(self.shape) * np.dtype(self.dtype).itemsize, _ARRAY_ALIGNMENT)


@dataclass(frozen=True)
class Layout:
    server: str  # who answers, for error messages
    slots: tuple[Slot, ...]
    spin: float = 5e-6  # seconds that a wait spins before it sleeps; on shared cores, more costs milliseconds
    patience: float = PATIENCE

    @property
    def size(self) -> int:
        """Whole pages, since that is what CUDA registers."""
        return _round_up(_native.MAILBOX_HEADER_BYTES + sum(slot.size for slot in self.slots), mmap.PAGESIZE)

    def blank(self) -> np.ndarray:
        """A buffer for this layout, with room to align it. Mappings of it agree modulo the page size."""
        return np.zeros(self.size + mmap.PAGESIZE, np.uint8)


class Mailbox:
    def __init__(self, layout: Layout, buffer: np.ndarray | None = None) -> None:
        """Without a buffer, the mailbox is private to this process."""
        self.layout = layout
        buffer = layout.blank() if buffer is None else buffer
        self.address = _round_up(buffer.ctypes.data, mmap.PAGESIZE)
        if self.address + layout.size > buffer.ctypes.data + buffer.nbytes:
            raise ValueError(f"a buffer of {buffer.nbytes} bytes is too small for a mailbox of {layout.size}")

        # Ray marks its views read-only, hence the way round through the address. Every array made from
        # `memory` keeps `buffer` alive.
        memory: Any = (ctypes.c_uint8 * layout.size).from_address(self.address)
        vars(memory)["buffer"] = buffer
        self.arrays: dict[str, np.ndarray] = {}
        offset = _native.MAILBOX_HEADER_BYTES
        for slot in layout.slots:
            self.arrays[slot.name] = np.frombuffer(memory, slot.dtype, math.prod(slot.shape), offset).reshape(
                slot.shape
            )
            offset += slot.size
        self._memory = memory
        self.header = _native.Mailbox(self.address, layout.server, layout.patience, layout.spin)

    def close(self) -> None:
        """Ends every wait for an answer, also a GPU's, and fails later ones until `reset`."""
        self.header.fail("it was closed")

    def reset(self) -> None:
        """Makes it as new, at the same address. Nobody may be using it, and a process that died must be gone."""
        ctypes.memset(self.address, 0, _native.MAILBOX_HEADER_BYTES)

    def is_shared(self, answer_handshake: Callable[[], tuple[int, int]]) -> bool:
        """`answer_handshake` must call that method on the other side, which has already attached.

        The order matters: a copy made for another node carries whatever was written before it was made.
        """
        nonce = secrets.randbits(64)
        self.header.set_nonce(False, nonce)
        return answer_handshake() == (nonce, self.header.nonce(True))

    def answer_handshake(self) -> tuple[int, int]:
        nonce = secrets.randbits(64)
        self.header.set_nonce(True, nonce)
        return self.header.nonce(False), nonce


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
