"""A model's files, opened: its settings and its tensors, under the names that the files use."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ktray.weights.gguf_set import read_gguf_set
from ktray.weights.safetensors_folder import read_config, read_folder_tensors
from ktray.weights.tensors import Tensors


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    is_gguf: bool
    metadata: dict[str, Any]  # the GGUF header, or config.json
    tensors: Tensors


def open_checkpoint(path: Path) -> Checkpoint:
    """A safetensors folder, or any shard of a GGUF. Reads headers only."""
    if path.is_dir():
        return Checkpoint(path, False, read_config(path), read_folder_tensors(path))
    return Checkpoint(path, True, *read_gguf_set(path))
