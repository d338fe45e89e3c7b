"""Downloads from the Hugging Face hub only what a model needs. A model that is in the cache needs no network."""

import contextlib
import glob
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.file_names import (
    TOKENIZER_FILES,
    first_shard,
    gguf_models,
    gguf_shards,
    holds_tokenizer,
    quant_name,
    set_name,
)
from ktray.weights.hub_address import HubAddress
from ktray.weights.safetensors_folder import read_config, safetensors_shards
from ktray.weights.stand_ins import fetch_stand_ins

_TOP_LEVEL_SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".md")


class _HubError(ModelError):
    """The hub cannot be reached, or refuses."""


def from_hub(address: HubAddress, weights: bool, stand_ins: Path | None = None) -> Path:
    """For a quant, a GGUF file or a folder within the repository, the first shard of that GGUF. Otherwise a folder.

    Weights that are not cached are downloaded, unless there is a folder for `stand_ins`, which have only headers.
    """
    path = address.path
    # Any other file at the top, such as config.json or a shard of safetensors, stands for the whole repository.
    is_whole = not path.name or (len(path.parts) == 1 and path.suffix.lower() in _TOP_LEVEL_SUFFIXES)
    return (_folder if is_whole and not address.quant else _gguf)(address, weights, stand_ins)


def _gguf(address: HubAddress, weights: bool, stand_ins: Path | None) -> Path:
    def needed(first: Path) -> list[Path]:
        return gguf_shards(first) if weights else [first]

    for snapshot in _snapshots(address):
        found = _selected(address, gguf_models(path.relative_to(snapshot) for path in snapshot.rglob("*")))
        if len(found) == 1 and all(path.exists() for path in needed(snapshot / found[0])):
            return snapshot / found[0]
    models = gguf_models(_listing(address))
    found = _selected(address, models)
    if len(found) != 1:
        raise _no_single_model(address, models, found)
    if stand_ins:
        with _explained(address):
            fetch_stand_ins(address, needed(found[0]), stand_ins)
        return stand_ins / found[0]
    return _download(address, needed(found[0])) / found[0]


def _selected(address: HubAddress, models: list[Path]) -> list[Path]:
    if address.quant:
        return _matching(address.quant, models)
    return [model for model in models if model == first_shard(address.path) or address.path in model.parents]


def _no_single_model(address: HubAddress, models: list[Path], found: list[Path]) -> ModelError:
    repository, quant = address.repository, address.quant
    if not models:
        way_out = f"leave out ':{quant}'" if quant else "give the repository's own address for its safetensors"
        return ModelError(f"{repository} has no GGUF model; {way_out}, or name a repository of GGUF files")
    choices = _choices(found or models, among=models)
    if quant:
        problem = f"{len(found)} models that are {quant}" if found else f"no quant {quant}"
        return ModelError(f"{repository} has {problem}; after the colon, give one of {choices}")
    problem = f"{len(found)} models" if found else "no model"
    return ModelError(f"{repository} has {problem} at {address.path}; write {repository}:QUANT with one of {choices}")


def _matching(quant: str, models: list[Path]) -> list[Path]:
    """Whole names only, so that the answer is the same among the cached files as among all."""

    def names(model: Path) -> set[str]:
        spellings = (quant_name(model), set_name(model), _full_name(model), model.name, str(model))
        return {name.upper() for name in spellings}

    exact = [model for model in models if _full_name(model).upper() == quant.upper()]
    return exact or [model for model in models if quant.upper() in names(model)]


def _choices(models: list[Path], among: list[Path]) -> str:
    """A quant's name where that is enough to tell a model from all the others, and its whole name where not."""
    counts = Counter(map(quant_name, among))
    names = (quant if (quant := quant_name(model)) and counts[quant] == 1 else _full_name(model) for model in models)
    return ", ".join(sorted(names))


def _full_name(model: Path) -> str:
    return str(model.parent / set_name(model))


def _folder(address: HubAddress, weights: bool, stand_ins: Path | None) -> Path:
    usable = [snapshot for snapshot in _snapshots(address) if _holds_model(snapshot, weights)]
    for snapshot in usable:
        # Another program may have fetched only the config, or only the weights.
        if holds_tokenizer(snapshot) and (weights or (snapshot / "tokenizer_config.json").exists()):
            return snapshot
    try:
        return _download_folder(address, weights, stand_ins)
    except _HubError:
        if usable:
            return usable[0]
        raise


def _download_folder(address: HubAddress, weights: bool, stand_ins: Path | None) -> Path:
    repository, files = address.repository, _listing(address)
    text = [f for f in files if len(f.parts) == 1 and (f.suffix in (".json", ".jinja") or f.name in TOKENIZER_FILES)]
    if not any(file.suffix == ".safetensors" for file in files):
        if (models := gguf_models(files)) and (weights or not any(f.name in TOKENIZER_FILES for f in text)):
            choices = _choices(models, among=models)
            raise ModelError(f"{repository} holds GGUF files; write {repository}:QUANT with one of {choices}")
        if weights or not text:
            raise ModelError(f"{repository} has no safetensors or GGUF model")
    # The tokenizer comes after the other text, so a cache that has it was not interrupted before the chat template.
    tokenizers = [file for file in text if file.name in TOKENIZER_FILES]
    folder = _download(address, [file for file in text if file not in tokenizers])
    if tokenizers:
        _download(address, tokenizers, folder.name)
    if not weights:
        return folder
    read_config(folder)  # refuses AWQ and the like before hundreds of gigabytes are fetched
    shards = [shard.relative_to(folder) for shard in safetensors_shards(folder)]
    if not stand_ins or _holds_model(folder, weights):
        return _download(address, shards, folder.name)
    for file in text:
        (stand_ins / file).symlink_to(folder / file)
    with _explained(address):
        fetch_stand_ins(address, shards, stand_ins)
    return stand_ins


def _holds_model(snapshot: Path, weights: bool) -> bool:
    if weights:
        return (snapshot / "config.json").exists() and all(shard.exists() for shard in safetensors_shards(snapshot))
    return (snapshot / "config.json").exists() or holds_tokenizer(snapshot)


def _snapshots(address: HubAddress) -> list[Path]:
    """Those in the cache that may serve the address, best first.

    Fetching one quant of an updated repository leaves the others in old snapshots, so those count for main too, unless
    another branch or tag names them.
    """
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{address.repository.replace('/', '--')}"
    try:
        refs = [path for path in (cache / "refs").rglob("*") if path.is_file()]
        commits = {str(path.relative_to(cache / "refs")): path.read_text().strip() for path in refs}
        snapshots = sorted((cache / "snapshots").iterdir(), key=lambda path: -path.stat().st_mtime)
    except OSError:
        return []
    own = [path for path in snapshots if path.name == commits.get(address.revision, address.revision)]
    if address.revision != "main" or "main" not in commits:
        return own
    return own + [path for path in snapshots if path.name not in commits.values()]


def _listing(address: HubAddress) -> list[Path]:
    from huggingface_hub import HfApi

    with _explained(address):
        files = HfApi().model_info(address.repository, revision=address.revision).siblings
    return [Path(file.rfilename) for file in files or []]


def _download(address: HubAddress, files: Iterable[Path], commit: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(str(file)) for file in files]
    with _explained(address):
        folder = snapshot_download(address.repository, allow_patterns=patterns, revision=commit or address.revision)
    return Path(str(folder))


@contextlib.contextmanager
def _explained(address: HubAddress) -> Iterator[None]:
    from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError

    try:
        yield
    except (ModelError, AttributeError, ImportError, NameError, TypeError):  # all but the first are faults in code
        raise
    except Exception as error:  # the hub's client lets through those of its HTTP library, which varies
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        if isinstance(error, RepositoryNotFoundError):
            reason = "the hub has no such repository, or it is private or gated (then run `hf auth login`)"
        elif isinstance(error, RevisionNotFoundError):
            reason = f"it has no branch, tag or commit {address.revision!r}"
        raise _HubError(f"{address.repository} is not a local path, and cannot be downloaded: {reason}") from None
