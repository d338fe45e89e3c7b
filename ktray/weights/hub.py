"""Downloads from the Hugging Face hub only what a model needs. A model that is in the cache needs no network."""

import contextlib
import glob
from collections.abc import Iterable, Iterator
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.file_names import TOKENIZER_FILES, gguf_models, gguf_shards, holds_tokenizer, quant_name, set_name
from ktray.weights.safetensors_folder import read_config, safetensors_shards
from ktray.weights.stand_ins import fetch_stand_ins


class _HubError(ModelError):
    """The hub cannot be reached, or refuses."""


def from_hub(repository: str, quant: str, weights: bool, stand_ins: Path | None = None) -> Path:
    """With `quant`, the first shard of that GGUF. Without, a folder.

    Weights that are not cached are downloaded, unless there is a folder for `stand_ins`, which have only headers.
    """
    return _gguf(repository, quant, weights, stand_ins) if quant else _folder(repository, weights, stand_ins)


def _gguf(repository: str, quant: str, weights: bool, stand_ins: Path | None) -> Path:
    def needed(first: Path) -> list[Path]:
        return gguf_shards(first) if weights else [first]

    for snapshot in _snapshots(repository):
        found = _matching(quant, gguf_models(path.relative_to(snapshot) for path in snapshot.rglob("*")))
        if len(found) == 1 and all(path.exists() for path in needed(snapshot / found[0])):
            return snapshot / found[0]
    models = gguf_models(_listing(repository))
    if not models:
        raise ModelError(f"{repository} has no GGUF model; leave out ':{quant}', or name a repository of GGUF files")
    found = _matching(quant, models)
    if len(found) != 1:
        problem = f"{len(found)} models that are {quant}" if found else f"no quant {quant}"
        raise ModelError(f"{repository} has {problem}; after the colon, give one of {_choices(found or models)}")
    if stand_ins:
        with _explained(repository):
            fetch_stand_ins(repository, needed(found[0]), stand_ins)
        return stand_ins / found[0]
    return _download(repository, needed(found[0])) / found[0]


def _matching(quant: str, models: list[Path]) -> list[Path]:
    """Whole names only, so that the answer is the same among the cached files as among all."""

    def names(model: Path) -> set[str]:
        spellings = (quant_name(model), set_name(model), _full_name(model), model.name, str(model))
        return {name.upper() for name in spellings}

    exact = [model for model in models if _full_name(model).upper() == quant.upper()]
    return exact or [model for model in models if quant.upper() in names(model)]


def _choices(models: list[Path]) -> str:
    quants = [quant_name(model) for model in models]
    names = (q if q and quants.count(q) == 1 else _full_name(model) for q, model in zip(quants, models, strict=True))
    return ", ".join(sorted(names))


def _full_name(model: Path) -> str:
    return str(model.parent / set_name(model))


def _folder(repository: str, weights: bool, stand_ins: Path | None) -> Path:
    usable = [snapshot for snapshot in _snapshots(repository) if _holds_model(snapshot, weights)]
    for snapshot in usable:
        # Another program may have fetched only the config, or only the weights.
        if holds_tokenizer(snapshot) and (weights or (snapshot / "tokenizer_config.json").exists()):
            return snapshot
    try:
        return _download_folder(repository, weights, stand_ins)
    except _HubError:
        if usable:
            return usable[0]
        raise


def _download_folder(repository: str, weights: bool, stand_ins: Path | None) -> Path:
    files = _listing(repository)
    text = [f for f in files if len(f.parts) == 1 and (f.suffix in (".json", ".jinja") or f.name in TOKENIZER_FILES)]
    if not any(file.suffix == ".safetensors" for file in files):
        if (models := gguf_models(files)) and (weights or not any(f.name in TOKENIZER_FILES for f in text)):
            raise ModelError(f"{repository} holds GGUF files; write {repository}:QUANT with one of {_choices(models)}")
        if weights or not text:
            raise ModelError(f"{repository} has no safetensors or GGUF model")
    # The tokenizer comes after the other text, so a cache that has it was not interrupted before the chat template.
    tokenizers = [file for file in text if file.name in TOKENIZER_FILES]
    folder = _download(repository, [file for file in text if file not in tokenizers])
    if tokenizers:
        _download(repository, tokenizers, folder.name)
    if not weights:
        return folder
    read_config(folder)  # refuses AWQ and the like before hundreds of gigabytes are fetched
    shards = [shard.relative_to(folder) for shard in safetensors_shards(folder)]
    if not stand_ins or _holds_model(folder, weights):
        return _download(repository, shards, folder.name)
    for file in text:
        (stand_ins / file).symlink_to(folder / file)
    with _explained(repository):
        fetch_stand_ins(repository, shards, stand_ins)
    return stand_ins


def _holds_model(snapshot: Path, weights: bool) -> bool:
    if weights:
        return (snapshot / "config.json").exists() and all(shard.exists() for shard in safetensors_shards(snapshot))
    return (snapshot / "config.json").exists() or holds_tokenizer(snapshot)


def _snapshots(repository: str) -> list[Path]:
    """The cached revisions, main first. Fetching one quant of an updated repository leaves the others in old ones."""
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
    try:
        main = (cache / "refs/main").read_text().strip()
        return sorted((cache / "snapshots").iterdir(), key=lambda path: (path.name != main, -path.stat().st_mtime))
    except OSError:
        return []


def _listing(repository: str) -> list[Path]:
    from huggingface_hub import HfApi

    with _explained(repository):
        return [Path(file.rfilename) for file in HfApi().model_info(repository).siblings or []]


def _download(repository: str, files: Iterable[Path], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(str(file)) for file in files]
    with _explained(repository):
        return Path(str(snapshot_download(repository, allow_patterns=patterns, revision=revision)))


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # the hub's client lets through those of its HTTP library, which varies
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        if isinstance(error, RepositoryNotFoundError):
            reason = "the hub has no such repository, or it is private or gated (then run `hf auth login`)"
        raise _HubError(f"{repository} is not a local path, and cannot be downloaded: {reason}") from None
