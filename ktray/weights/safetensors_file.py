"""Maps a safetensors file. The `safetensors` package hands out copies, and none of BF16 without torch."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from ktray.errors import ModelError
from ktray.weights.fp8 import Fp8Codes
from ktray.weights.json_file import MAX_JSON_BYTES
from ktray.weights.mapped import MappedFile
from ktray.weights.quant import BF16, F16, F32
from ktray.weights.tensors import Entry, Unreadable

_TYPES = {t.name: t for t in (BF16, F16, F32)}
_FP8 = "F8_E4M3"


def read_safetensors(file: MappedFile) -> dict[str, Entry]:
    # Not through the mapping, whose first fault would read megabytes of weights from each of 163 files.
    with file.path.open("rb") as reader:
        length = int.from_bytes(reader.read(8), "little")
        if reader.peek(1)[:1] != b"{":
            raise ModelError(f"{file.path} is not a safetensors file")
        if length > MAX_JSON_BYTES:
            raise ModelError(f"{file.path} claims a header of {length:,} bytes; it is damaged")
        text = reader.read(length)
    if len(text) < length:
        raise ModelError(f"{file.path} is truncated: it ends inside its header; download it again")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(content := dict(pairs)) < len(pairs):
            name = Counter(name for name, _ in pairs).most_common(1)[0][0]
            raise ModelError(f"{file.path} lists {name} twice; it is damaged")
        return content

    try:
        header = json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError):
        raise _damaged(file) from None
    header.pop("__metadata__", None)
    return {name: _entry(file, name, fields, 8 + length) for name, fields in header.items()}


def holds_safetensors_header(path: Path) -> bool:
    """Whether the start of a file, as far as it has been downloaded, has all that `read_safetensors` would read."""
    with path.open("rb") as reader:
        length = int.from_bytes(reader.read(8), "little")
    return length > MAX_JSON_BYTES or path.stat().st_size >= 8 + length


def _damaged(file: MappedFile) -> ModelError:
    return ModelError(f"{file.path} has a damaged safetensors header")


def _is_shape(sizes: list[Any]) -> bool:
    """An empty tensor's other sizes are not bounded by the file's, so they need a limit of their own."""
    are_sizes = len(sizes) <= 8 and {*map(type, sizes)} <= {int} and min(sizes, default=0) >= 0
    return are_sizes and math.prod(filter(None, sizes)) < 1 << 56


def _entry(file: MappedFile, name: str, fields: Any, base: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(start), int(end)]} if _is_shape(shape):
            shape = shape or [1]
        case _:
            raise _damaged(file)
    file.check_holds(name, base + end)
    if dtype != _FP8 and dtype not in _TYPES:
        return Unreadable(f"has type {dtype}; from safetensors ktray reads {', '.join(_TYPES)} and {_FP8}")
    size = math.prod(shape) * (1 if dtype == _FP8 else _TYPES[dtype].block_bytes)
    if start < 0 or end - start != size:
        raise ModelError(
            f"{file.path}: tensor {name} of shape {tuple(shape)} needs {size:,} bytes, "
            f"but lies from {start:,} to {end:,}; the header is damaged"
        )
    if dtype == _FP8:
        return Fp8Codes(file.view(shape, base + start))
    return file.weight(name, _TYPES[dtype], shape, base + start)
