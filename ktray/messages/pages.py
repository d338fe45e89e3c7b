"""What passes between the engine and the KV-cache manager. An owner is a request's number, and tokens are int32."""

from dataclasses import dataclass

from ktray.messages.copies import Copied, Copy


@dataclass(frozen=True)
class Opening:
    """Comes before an owner's first want, and again after a release."""

    owner: int
    salt: str
    tokens: bytes
    most_cached: int | None = None  # pages; it needs the logits of all later ones, so it computes them in its own
    key_name: str = ""


@dataclass(frozen=True)
class Commit:
    owner: int
    pages: int  # from its first: they are full, and the steps that wrote them have returned
    tokens: bytes  # those that the manager lacks, up to the end of these pages


@dataclass(frozen=True)
class Held:
    """A request's full pages at the time of a failure."""

    salt: str
    tokens: bytes
    pages: tuple[int, ...]
    key_name: str = ""


@dataclass(frozen=True)
class PageOrder:
    """Its parts take effect in this order."""

    copied: tuple[Copied, ...] = ()
    commits: tuple[Commit, ...] = ()
    releases: tuple[int, ...] = ()  # owners whose pages no step names any more
    openings: tuple[Opening, ...] = ()
    wants: tuple[tuple[int, int], ...] = ()  # (owner, further pages), most urgent first; at first, for all its tokens


@dataclass(frozen=True)
class Span:
    """The pages that an owner may compute. Those before hold their KV, and later ones may be another's to fill."""

    start: int
    stop: int | None  # None if nothing follows from the cache


@dataclass(frozen=True)
class CacheStats:
    """In pages."""

    on_device: int = 0
    in_ram: int = 0
    loaded: int = 0  # from host memory, since start-up
    read: int = 0  # from disk
    copying: bool = False  # whether any are still on their way between tiers


@dataclass(frozen=True)
class PageGrant:
    pages: dict[int, list[int]]  # by owner; each got all that it wanted
    spans: dict[int, Span]  # those that changed; one comes with an owner's first pages
    copies: tuple[Copy, ...]  # to start now; each is reported in a later order
    free: int  # cached pages that nobody holds included
    more_coming: bool  # released pages are still being copied
    stats: CacheStats
