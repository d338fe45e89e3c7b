"""What passes between the engine and the KV-cache manager. An owner is a request's number."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PageOrder:
    releases: tuple[int, ...]  # owners whose pages no step names any more
    wants: tuple[tuple[int, int], ...]  # (owner, further pages), most urgent first


@dataclass(frozen=True)
class PageGrant:
    pages: dict[int, list[int]]  # by owner; each got all that it wanted
    free: int
