"""Finds a model on disk, downloading it if it is a hub id. A model that is already there needs no network."""

import re
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.checkpoint import safetensors_shards

_TEXT_FILES = ["*.json", "*.jinja"]
_WEIGHT_FILES = ["model*.safetensors"]


def is_hub_id(model: str) -> bool:
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) is not None
        and not model.lower().endswith(".gguf")
        and not Path(model).exists()
    )


def locate_model(model: str, weights: bool = True) -> Path:
    """A GGUF file or a safetensors folder. Without `weights`, only the config and tokenizer are fetched."""
    if is_hub_id(model):
        return _from_hub(model, weights)
    path = Path(model).expanduser().absolute()
    if not path.exists():
        raise ModelError(f"{model} does not exist; give a GGUF file, a safetensors folder or a hub id (org/name)")
    if path.is_dir() and not any(path.glob("*.safetensors")):
        ggufs = sorted(path.glob("*.gguf"))
        if len(ggufs) == 1:
            return ggufs[0]
        found = f"{len(ggufs)} GGUF files; name one of them" if ggufs else "no safetensors or GGUF file"
        raise ModelError(f"{model} holds {found}")
    return path


def _from_hub(repository: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    config = try_to_load_from_cache(repository, "config.json")
    cached = Path(config).parent if isinstance(config, str) and _is_complete(Path(config).parent) else None
    if cached and (cached / "tokenizer.json").exists():  # another program may have fetched only the weights
        return cached
    try:
        # Two rounds, so that a cache with every weight in it has the tokenizer too.
        folder = Path(str(snapshot_download(repository, allow_patterns=_TEXT_FILES)))
        if weights:
            snapshot_download(repository, allow_patterns=_WEIGHT_FILES, revision=folder.name)
    except Exception as error:  # the hub's client lets through those of its HTTP library, which varies
        if cached:
            return cached
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise ModelError(f"{repository} is not a local path, and cannot be downloaded: {reason}") from None
    if weights and not _is_complete(folder):
        raise ModelError(f"{repository} has no safetensors weights; for a GGUF, download it and give its path")
    return folder


def _is_complete(folder: Path) -> bool:
    return all(shard.exists() for shard in safetensors_shards(folder))
