"""A Hugging Face model folder: config.json, and one safetensors file or an index of many."""

from pathlib import Path, PurePosixPath
from typing import Any

from ktray.errors import ModelError
from ktray.weights.impostors import refuse_missing
from ktray.weights.json_file import read_json
from ktray.weights.mapped import MappedFile
from ktray.weights.quantization_config import check_quantization
from ktray.weights.safetensors_file import read_safetensors
from ktray.weights.tensors import Absent, Tensors

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


def read_config(folder: Path) -> dict[str, Any]:
    """Refuses a model that is quantised in a way that ktray does not read."""
    path = folder / "config.json"
    config = read_json(path)
    check_quantization(path, config)
    return config


def read_folder_tensors(folder: Path) -> Tensors:
    index = _read_index(folder)
    shards = _shards(folder, index)
    if index and folder / _SINGLE not in shards and (folder / _SINGLE).exists():
        raise ModelError(f"{folder} holds two models, {_SINGLE} and the one in {_INDEX}; move one of them away")
    if not index and not shards[0].exists():
        raise ModelError(f"{folder} has neither {_SINGLE} nor {_INDEX}, which lists the shards; download it")
    refuse_missing(shards)
    tensors = Tensors()
    for shard in shards:
        tensors.add(shard, read_safetensors(MappedFile.open(shard)))
    for name in [name for name in index if name not in tensors]:
        absent = Absent(f"is not there, though {_INDEX} says so; the files are of different models or versions")
        tensors.add(folder / index[name], {name: absent})
    return tensors


def safetensors_shards(folder: Path) -> list[Path]:
    """The weight files that a folder ought to hold."""
    return _shards(folder, _read_index(folder))


def _shards(folder: Path, index: dict[str, str]) -> list[Path]:
    return [folder / name for name in sorted({*index.values()}) or [_SINGLE]]


def _read_index(folder: Path) -> dict[str, str]:
    """Each tensor's file. Empty if the folder has no index."""
    path = folder / _INDEX
    if not path.exists():
        return {}
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not index or not all(isinstance(name, str) for name in index.values()):
        raise ModelError(f"{path} has no weight_map from tensors to files")
    # By name alone: in the hub's cache, every file is a link that leads out of the folder.
    for name in {*index.values()}:
        if name.startswith("/") or ".." in PurePosixPath(name).parts:
            raise ModelError(f"{path} names {name!r}, which is outside the model's folder")
        if not name.endswith(".safetensors") or not name.isprintable() or len(name.encode()) > 255:
            raise ModelError(f"{path} names {name[:255]!r}, which is not a safetensors file")
    return index
