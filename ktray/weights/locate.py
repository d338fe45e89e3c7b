"""Finds a model on disk, downloading it if it is a hub id."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.file_names import first_shard, gguf_models, holds_tokenizer
from ktray.weights.hub import from_hub
from ktray.weights.hub_address import is_hub_address, parse_hub_address

_PIECE = re.compile(r"(.*\.gguf)[.-](?:part\d+of\d+|split-[a-z])")  # cut by `split`, not by `llama-gguf-split`


def is_hub_id(model: str) -> bool:
    """`org/name`, `org/name:QUANT`, or an address on the hub, unless there is such a path."""
    return is_hub_address(model) and not os.path.exists(model)


def locate_model(model: str, weights: bool = True) -> Path:
    """A GGUF file, the first if it has shards, or a safetensors folder.

    Without `weights`, only the config and tokenizer are fetched, and a folder need hold no more than those.
    """
    if is_hub_id(model):
        return from_hub(parse_hub_address(model), weights)
    if re.match(r"https?://", model):
        raise ModelError(f"{model} is not on huggingface.co; download the model, and give its path")
    path = Path(os.path.expanduser(model)).absolute()
    if not os.path.exists(path):
        raise ModelError(
            f"{model} does not exist; give a GGUF file, a model's folder or a hub id (org/name or org/name:QUANT)"
        )
    if path.is_dir():
        return _in_folder(path, weights)
    _refuse_piece(path)
    return path.parent if path.suffix == ".safetensors" else first_shard(path)


def unambiguous(located: Path) -> Path:
    """A path that `locate_model` takes for the same model, even if its folder holds others."""
    return _visible(located, "*.safetensors")[0] if located.is_dir() else located


@contextlib.contextmanager
def locate_headers(model: str) -> Iterator[Path]:
    """As `locate_model`, but from the hub only headers are fetched. Such a model can be planned, and must not run."""
    if not is_hub_id(model):
        yield locate_model(model)
        return
    with tempfile.TemporaryDirectory(prefix="ktray-headers-") as folder:
        yield from_hub(parse_hub_address(model), True, Path(folder))


def _in_folder(folder: Path, weights: bool) -> Path:
    models = _models_in(folder, folder)
    if not any(model.suffix == ".safetensors" for model in models):
        # GGUF repositories keep small quants at the top, and each large one in a folder.
        models += [model for inner in _visible(folder, "*/") for model in _models_in(inner, folder)]
    if len(models) == 1:
        return models[0].parent if models[0].suffix == ".safetensors" else models[0]
    if not weights and ((folder / "config.json").exists() or holds_tokenizer(folder)):
        return folder
    if models:
        names = ", ".join(str(model.relative_to(folder)) for model in models)
        raise ModelError(f"{folder} holds {len(models)} models; give the path of one of them: {names}")
    for path in _visible(folder, "*"):
        _refuse_piece(path)
    if pickles := _visible(folder, "pytorch_model*.bin") + _visible(folder, "*.pth"):
        raise ModelError(f"{pickles[0]} is a PyTorch pickle, which can run code; download safetensors or a GGUF")
    raise ModelError(f"{folder} holds no safetensors or GGUF model" + ("" if weights else ", and no tokenizer.json"))


def _models_in(folder: Path, given: Path) -> list[Path]:
    """One file of each. The name of the folder that the user has `given` says nothing about its files."""
    ggufs = gguf_models(path.relative_to(given) for path in _visible(folder, "*"))
    return [given / model for model in ggufs] + _visible(folder, "*.safetensors")[:1]


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _refuse_piece(path: Path) -> None:
    if match := _PIECE.fullmatch(path.name):
        raise ModelError(f"{path} is a piece of a file; join the pieces with `cat {match[1]}?* > {match[1]}`")
