"""A GGUF model: one file, or the shards that `llama-gguf-split` makes, of which the first has the metadata."""

from pathlib import Path
from typing import Any

from ktray.errors import ModelError
from ktray.weights.file_names import gguf_shards
from ktray.weights.gguf_file import read_gguf
from ktray.weights.impostors import refuse_missing
from ktray.weights.tensors import Tensors

_SAME_IN_ALL = ("split.tensors.count", "general.architecture", "general.name")  # where a shard has them
_NOT_MODELS = {"mmproj": "a vision projector (mmproj)", "imatrix": "an importance matrix", "adapter": "a LoRA adapter"}


def read_gguf_set(path: Path) -> tuple[dict[str, Any], Tensors]:
    """`path` is any shard."""
    shards = gguf_shards(path)
    if len(shards) > 1:
        refuse_missing(shards)
    metadata: dict[str, Any] = {}
    tensors = Tensors()
    for index, shard in enumerate(shards):
        file = read_gguf(shard)
        metadata = metadata if index else file.metadata
        _check_place(shard, file.metadata, index, len(shards))
        for key in _SAME_IN_ALL:
            if key in metadata and key in file.metadata and str(file.metadata[key]) != str(metadata[key]):
                raise ModelError(
                    f"{shard} and {shards[0].name} are shards of different models: {key} is "
                    f"{file.metadata[key]!r} in one and {metadata[key]!r} in the other; download them again"
                )
        tensors.add(shard, file.tensors)
    if len(shards) > 1 and (count := _number(shards[0], metadata, "split.tensors.count")) != len(tensors):
        raise ModelError(
            f"{shards[0]} announces {count} tensors, but its {len(shards)} shards hold {len(tensors)}; "
            "they are shards of different models or versions, so download them again"
        )
    kind = _NOT_MODELS.get(str(metadata.get("general.type")))
    if any(".nextn." in name for name in tensors) and not any(name.startswith("blk.0.") for name in tensors):
        kind = "a draft for multi-token prediction (MTP)"
    if kind:
        raise ModelError(f"{path} is {kind}, not a model; give the model's own GGUF file")
    return metadata, tensors


def _check_place(shard: Path, metadata: dict[str, Any], index: int, total: int) -> None:
    number, count = _number(shard, metadata, "split.no"), max(1, _number(shard, metadata, "split.count"))
    if total == 1 and count > 1:
        raise ModelError(
            f"{shard} is shard {number + 1} of {count}, and the others are found by name; "
            f"give it back its name, which ends in -{number + 1:05}-of-{count:05}.gguf"
        )
    if (number, count) != (index, total):
        raise ModelError(
            f"{shard} is shard {number + 1} of {count} by its header, not {index + 1} of {total}; "
            "it was renamed or is of a different model, so download it again"
        )


def _number(shard: Path, metadata: dict[str, Any], key: str) -> int:
    value = metadata.get(key, 0)
    if type(value) is not int:
        raise ModelError(f"{shard} is damaged: its {key} is {value!r:.80}")
    return value
