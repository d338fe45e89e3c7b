"""What a starting or failing deployment tells `ktray serve`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    task: str
    fraction: float


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class StartFailure:
    cause: str


@dataclass(frozen=True)
class Ready:
    url: str


Event = Progress | Note | StartFailure | Ready
