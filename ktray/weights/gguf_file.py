"""Parses a GGUF header. `gguf.GGUFReader` takes seconds on a real vocabulary, and every actor reads the header."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ktray.errors import ModelError
from ktray.weights.mapped import MappedFile
from ktray.weights.quant import QUANT_TYPES
from ktray.weights.weight import Weight

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_DIMENSIONS = 4
_TYPES = {t.id: t for t in QUANT_TYPES.values()}


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]  # arrays of strings are lists, and arrays of numbers are NumPy arrays
    tensors: dict[str, Weight]


def read_gguf(file: MappedFile) -> GgufFile:
    cursor = _Cursor(file)
    if cursor.take(4) != b"GGUF":
        raise ModelError(f"{file.path} is not a GGUF file")
    version, tensor_count, key_count = (cursor.scalar(code) for code in "IQQ")
    if version not in (2, 3):
        raise ModelError(f"{file.path} has GGUF version {version}; ktray reads versions 2 and 3")
    metadata = {cursor.string(): cursor.value(cursor.scalar("I")) for _ in range(key_count)}

    entries = []
    for _ in range(tensor_count):
        name = cursor.string()
        dimensions = cursor.scalar("I")
        if dimensions > _MAX_DIMENSIONS:
            raise ModelError(f"{file.path}: tensor {name[:80]!r} has {dimensions} dimensions; the header is damaged")
        shape = [cursor.scalar("Q") for _ in range(dimensions)][::-1] or [1]
        entries.append((name, shape, cursor.scalar("I"), cursor.scalar("Q")))
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ModelError(f"{file.path} has an alignment of {alignment!r}; it is damaged")
    start = math.ceil(cursor.offset / alignment) * alignment

    tensors = {}
    for name, shape, type_id, offset in entries:
        if type_id not in _TYPES:
            raise ModelError(
                f"{file.path}: tensor {name} has type {_type_name(type_id)}; ktray reads {', '.join(QUANT_TYPES)}"
            )
        tensors[name] = file.weight(name, _TYPES[type_id], shape, start + offset)
    return GgufFile(metadata, tensors)


def read_gguf_metadata(path: Path) -> dict[str, Any]:
    return read_gguf(MappedFile(path)).metadata


def _type_name(type_id: int) -> str:
    return next((t.name for t in gguf.GGMLQuantizationType if t == type_id), f"number {type_id}")


class _Cursor:
    def __init__(self, file: MappedFile) -> None:
        self._path, self._bytes = file.path, file.mapping
        self.offset = 0

    def take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > len(self._bytes):
            raise ModelError(f"{self._path} ends inside its header; it is truncated or damaged")
        return self._bytes[start : self.offset]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind in _SCALARS:
            return self.scalar(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ModelError(f"{self._path} has a header value of unknown kind {kind}; it is damaged")
        kind, count = self.scalar("I"), self.scalar("Q")
        if kind in _SCALARS:
            dtype = np.dtype("<" + _SCALARS[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        return [self.value(kind) for _ in range(count)]
