"""A model's files, opened: its settings and its tensors, under the names that the files use."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktray.errors import ModelError
from ktray.weights.gguf_file import read_gguf
from ktray.weights.mapped import MappedFile
from ktray.weights.safetensors_file import read_safetensors
from ktray.weights.weight import Weight


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    is_gguf: bool
    metadata: dict[str, Any]  # the GGUF header, or config.json
    tensors: dict[str, Weight]
    files: tuple[MappedFile, ...]

    def drop_pages(self, weight: Weight) -> None:
        """Give back the memory that reading `weight` took. Call it once the weight has been copied."""
        for file in self.files:
            file.drop_pages(weight.data)


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads headers only."""
    if not path.is_dir():
        file = MappedFile(path)
        gguf = read_gguf(file)
        if gguf.metadata.get("split.count", 1) > 1:
            raise ModelError(f"{path} is one part of a split GGUF; join the parts with `llama-gguf-split --merge`")
        return Checkpoint(path, True, gguf.metadata, gguf.tensors, (file,))
    config = _read_json(path / "config.json")
    files = tuple(MappedFile(shard) for shard in safetensors_shards(path))
    tensors = {name: weight for file in files for name, weight in read_safetensors(file).items()}
    return Checkpoint(path, False, config, tensors, files)


def safetensors_shards(folder: Path) -> list[Path]:
    """The weight files that a folder ought to hold."""
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    shards = _read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content
