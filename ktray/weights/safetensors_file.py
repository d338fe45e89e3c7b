"""Maps a safetensors file. The `safetensors` package hands out copies, and none of BF16 without torch."""

import json

from ktray.errors import ModelError
from ktray.weights.mapped import MappedFile
from ktray.weights.quant import BF16, F16, F32
from ktray.weights.weight import Weight

_TYPES = {t.name: t for t in (BF16, F16, F32)}


def read_safetensors(file: MappedFile) -> dict[str, Weight]:
    start = 8 + int.from_bytes(file.mapping[:8], "little")
    if start > len(file.mapping):
        raise ModelError(f"{file.path} is truncated, or is not a safetensors file")
    tensors = {}
    try:
        for name, entry in json.loads(file.mapping[8:start]).items():
            if name == "__metadata__":
                continue
            if entry["dtype"] not in _TYPES:
                raise ModelError(
                    f"{file.path}: tensor {name} has type {entry['dtype']}; "
                    f"from safetensors ktray reads {', '.join(_TYPES)}"
                )
            offset = start + entry["data_offsets"][0]
            tensors[name] = file.weight(name, _TYPES[entry["dtype"]], entry["shape"] or [1], offset)
    except (ValueError, TypeError, LookupError, AttributeError):
        raise ModelError(f"{file.path} has a damaged safetensors header") from None
    return tensors
