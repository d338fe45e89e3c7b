"""A model's tensors by name, gathered from one file or many."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ktray.errors import ModelError
from ktray.weights.fp8 import Fp8Codes
from ktray.weights.weight import Weight


@dataclass(frozen=True)
class Unreadable:
    """A tensor that stops a model only if the model uses it."""

    reason: str  # follows "tensor NAME"


class Absent(Unreadable):
    """A tensor that an index lists and no file holds."""


Entry = Weight | Fp8Codes | Unreadable


class Tensors(Mapping[str, Weight]):
    """Looking up a tensor that ktray cannot read raises `ModelError`."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._paths: dict[str, Path] = {}

    def add(self, path: Path, entries: Mapping[str, Entry]) -> None:
        if repeated := [name for name in entries if name in self._entries]:
            raise ModelError(
                f"tensor {repeated[0]} is in both {self._paths[repeated[0]]} and {path}; "
                "they are not shards of the same model, so download it again"
            )
        self._entries.update(entries)
        self._paths.update(dict.fromkeys(entries, path))

    def __getitem__(self, name: str) -> Weight:
        entry = self._entries[name]
        if isinstance(entry, Weight):
            return entry
        if isinstance(entry, Unreadable):
            reason = entry.reason
        else:
            scales = self._entries.get(self._scales_name(name))
            if not isinstance(scales, Weight):
                reason = f"is FP8, but there is no {name}_scale_inv or {name}_scale in F32, BF16 or F16 to scale it"
            elif not (reason := entry.objection_to(scales)):
                return entry.scaled_by(scales)
        raise ModelError(f"{self._paths[name]}: tensor {name} {reason}")

    def stored_names(self) -> list[str]:
        """Of the tensors that the files hold. FP8 scales count as a part of their weight."""
        entries = self._entries.items()
        scales = {self._scales_name(name) for name, entry in entries if isinstance(entry, Fp8Codes)}
        return [name for name, entry in entries if name not in scales and not isinstance(entry, Absent)]

    def _scales_name(self, name: str) -> str:
        """DeepSeek's name for a tensor's scales, or else compressed-tensors'. Despite the names, both multiply."""
        return f"{name}_scale_inv" if f"{name}_scale_inv" in self._entries else f"{name}_scale"

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)
