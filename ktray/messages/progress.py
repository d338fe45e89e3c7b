"""What a starting or failing deployment tells `ktray serve` and the routers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    task: str
    fraction: float


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Waiting:
    """For hardware, or for a replica to be replaced."""

    cause: str


@dataclass(frozen=True)
class Failure:
    """A deployment did not start, or a replica has given up."""

    cause: str


@dataclass(frozen=True)
class Ready:
    url: str


Event = Progress | Note | Waiting | Failure | Ready
