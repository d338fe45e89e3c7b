"""Tells whether two nodes, or one node at two times, have the same model, without reading all of it."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.file_names import TOKENIZER_FILES
from ktray.weights.watch import weight_paths

Fingerprint = Mapping[str, str]  # a digest for each part of a model that a node has

_WEIGHT_PARTS = ("weights", "header", "config.json")
_TEXT_FILES = ("config.json", *TOKENIZER_FILES, "tokenizer_config.json", "chat_template.jinja")
_HEADER_BYTES = 32 << 20  # a GGUF's settings, tokenizer and template lie within these
_SAMPLES, _FEWEST_SAMPLES, _SAMPLE_BYTES = 1024, 4, 4096  # of a model, and of each of its files


def fingerprint(model: Path) -> Fingerprint:
    """Weights are sampled evenly, which tells quants and fine-tunes apart. A router's node may have no weights."""
    try:
        if model.is_dir():
            parts = {name: _digest([(model / name).read_bytes()]) for name in _TEXT_FILES if (model / name).exists()}
        else:
            with model.open("rb") as file:
                parts = {"header": _digest(file.read(1 << 20) for _ in range(_HEADER_BYTES >> 20))}
        if all(map(os.path.exists, paths := weight_paths(model))):
            count = max(_FEWEST_SAMPLES, _SAMPLES // len(paths))
            parts["weights"] = _digest(sample for path in paths for sample in _samples(path, count))
    except OSError as error:
        raise ModelError(f"cannot read {error.filename or model}: {error.strerror}") from None
    return parts


def same_model(first: Fingerprint, second: Fingerprint) -> bool:
    """Whether they agree in every part that both have, the tokenizer and the template included."""
    return all(first[name] == second[name] for name in first.keys() & second.keys())


def same_weights(first: Fingerprint, second: Fingerprint) -> bool:
    return all(first.get(name) == second.get(name) for name in _WEIGHT_PARTS)


def _samples(path: Path, count: int) -> Iterable[bytes]:
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        yield b"%d" % size
        for index in range(count):
            yield os.pread(file.fileno(), _SAMPLE_BYTES, max(0, size - _SAMPLE_BYTES) * index // (count - 1))


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:32]
