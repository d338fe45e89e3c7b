"""Parses a GGUF header. `gguf.GGUFReader` takes seconds on a real vocabulary, and every actor reads the header."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ktray.errors import ModelError
from ktray.weights.file_names import first_shard
from ktray.weights.foreign_types import describe_type
from ktray.weights.mapped import MappedFile
from ktray.weights.quant import FP8, QUANT_TYPES
from ktray.weights.tensors import Entry, Unreadable

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {t.id: t for t in QUANT_TYPES.values() if t is not FP8}

# A file's size bounds nothing when it is 50 GB. Each of these is several times what any real model has.
_MAX_HEADER_BYTES = 128 << 20
_MAX_ENTRIES = 1 << 16  # keys, and tensors
_MAX_STRINGS = 1 << 21  # in all arrays together
_MAX_NAME_BYTES = 1 << 10
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # arrays of strings are lists, and arrays of numbers are NumPy arrays
    tensors: dict[str, Entry]


def read_gguf(path: Path) -> GgufFile:
    """One file, which may be a shard."""
    file = MappedFile.open(path)
    header = _Header(file)
    metadata, tensor_count = header.metadata()
    listed = header.tensors(tensor_count)
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise header.damaged(f"has an alignment of {alignment!r:.80}")
    start = header.offset + -header.offset % alignment

    tensors: dict[str, Entry] = {}
    for name, (shape, type_id, offset) in listed.items():
        if type_id in _TYPES:
            tensors[name] = file.weight(name, _TYPES[type_id], shape, start + offset)
        else:
            found, known = describe_type(type_id), ", ".join(t.name for t in _TYPES.values())
            tensors[name] = Unreadable(f"has type {found}; ktray reads {known}, so use another quant")
    return GgufFile(metadata, tensors)


def read_gguf_metadata(path: Path) -> dict[str, Any]:
    """Of the model that `path` is any shard of. Its tensors need not be there."""
    return _Header(MappedFile.open(first_shard(path))).metadata()[0]


def holds_gguf_header(path: Path) -> bool:
    """Whether the start of a file, as far as it has been downloaded, has all of the header."""
    header = _Header(MappedFile.open(path))
    try:
        header.tensors(header.metadata()[1])
    except _EndsInHeader:
        return False
    return True


class _EndsInHeader(ModelError):
    pass


class _Header:
    def __init__(self, file: MappedFile) -> None:
        self._file, self._end = file, min(len(file), _MAX_HEADER_BYTES)
        self._bytes = np.asarray(file).data
        self._strings_left = _MAX_STRINGS
        self.offset = 0

    def metadata(self) -> tuple[dict[str, Any], int]:
        """And the number of tensors, whose list comes next."""
        path = self._file.path
        if self._bytes[:4] != b"GGUF":
            raise ModelError(f"{path} is not a GGUF file; it begins with {self._bytes[:24].tobytes()!r}")
        version = self._take(8)[4:]
        if int.from_bytes(version, "big") in (2, 3):
            raise ModelError(f"{path} is a big-endian GGUF, made for IBM Z; download the ordinary, little-endian one")
        if (number := int.from_bytes(version, "little")) not in (2, 3):
            raise ModelError(f"{path} has GGUF version {number}; ktray reads versions 2 and 3")
        tensor_count, metadata = self._count("Q", "tensors", _MAX_ENTRIES), {}
        for _ in range(self._count("Q", "keys", _MAX_ENTRIES)):
            key = self._name()
            if key in metadata:
                raise self.damaged(f"lists the key {key!r} twice")
            metadata[key] = self._value(key)
        return metadata, tensor_count

    def tensors(self, count: int) -> dict[str, tuple[list[int], int, int]]:
        """The shape, type and offset of each."""
        listed = {}
        for _ in range(count):
            name = self._name()
            if name in listed:
                raise self.damaged(f"lists tensor {name} twice")
            dimensions = self._count("I", f"dimensions for tensor {name}", _MAX_DIMENSIONS)
            shape = [self._scalar("Q") for _ in range(dimensions)][::-1] or [1]
            if min(shape) < 1:
                raise self.damaged(f"gives tensor {name} the shape {tuple(shape)}")
            listed[name] = shape, self._scalar("I"), self._scalar("Q")
        return listed

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize(code)))[0]

    def _count(self, code: str, what: str, limit: int) -> int:
        if (count := self._scalar(code)) > limit:
            raise self.damaged(f"claims {count:,} {what}")
        return count

    def _name(self) -> str:
        return self._take(self._count("Q", "bytes for a name", _MAX_NAME_BYTES)).decode(errors="replace")

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"{self._file.path} is damaged: its header {what}; download it again")

    def _take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > self._end:
            if self.offset > _MAX_HEADER_BYTES:
                raise self.damaged(f"claims to be {self.offset:,} bytes long or more")
            raise _EndsInHeader(f"{self._file.path} is truncated: it ends inside its header; download it again")
        return self._bytes[start : self.offset].tobytes()

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _value(self, key: str) -> Any:
        kind = self._scalar("I")
        if kind in _SCALARS:
            return self._scalar(_SCALARS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind = self._scalar("I")
            if kind in _SCALARS:
                dtype = np.dtype("<" + _SCALARS[kind])
                count = self._count("Q", f"numbers for {key}", _MAX_HEADER_BYTES)
                return np.frombuffer(self._take(count * dtype.itemsize), dtype)
            if kind == _STRING:
                count = self._count("Q", f"strings for {key}", self._strings_left)
                self._strings_left -= count
                return [self._string() for _ in range(count)]
        raise self.damaged(f"has nested arrays for {key}" if kind == _ARRAY else f"gives {key} the unknown kind {kind}")
