"""Chooses among the replicas of a model: by the prefix that each has cached, and then by load. It calls nothing."""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence
from typing import Any

from ktray.messages.generation import Request

_BLOCK = 64  # tokens
_REMEMBERED = 1 << 17  # blocks, of all replicas
# A replica keeps its prefixes' requests until it has so many more than the least busy. Each one beyond that
# outweighs so many cached tokens, so that a common system prompt spreads, and a long conversation stays.
_FREE_LEAD, _TOKENS_PER_REQUEST = 2, 4096
_SHUNNED_SECONDS = 15  # Serve withdraws a failed replica within that time


class Balancer:
    """It takes a replica to have what it was sent. Serve may call it from another thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sent: OrderedDict[tuple[str, int], None] = OrderedDict()
        self._load: Counter[str] = Counter()
        self._shunned: dict[str, float] = {}

    def rank(self, blocks: Sequence[int], replicas: Collection[str], recovering: Collection[str]) -> list[str]:
        """Best first."""
        with self._lock:
            self._shunned = {name: end for name, end in self._shunned.items() if end > time.monotonic()}
            usable = [name for name in replicas if name not in self._shunned]
            least = min((self._load[name] for name in usable), default=0)

            def cost(name: str) -> tuple[bool, int, int]:
                cached = next((i for i, block in enumerate(blocks) if (name, block) not in self._sent), len(blocks))
                lead = max(0, self._load[name] - least - _FREE_LEAD)
                return name in recovering, lead * _TOKENS_PER_REQUEST - cached * _BLOCK, self._load[name]

            return sorted(usable, key=cost)

    def move(self, blocks: Sequence[int], source: str | None, target: str | None) -> None:
        """A request goes to `target`, and leaves `source`."""
        with self._lock:
            self._load = self._load + Counter(filter(None, [target])) - Counter(filter(None, [source]))
            if target:
                for block in reversed(blocks):  # so that a prefix is forgotten from its end
                    self._sent[target, block] = None
                    self._sent.move_to_end((target, block))
            while len(self._sent) > _REMEMBERED:
                self._sent.popitem(last=False)

    def shun(self, replica: str) -> None:
        with self._lock:
            self._shunned[replica] = time.monotonic() + _SHUNNED_SECONDS


class Ticket:
    """Goes with a request as far as Serve's choice of a replica, which happens in the router's process."""

    def __init__(self, balancer: Balancer, request: Request) -> None:
        self._balancer, self._blocks = balancer, _blocks_of(request)
        self.replica: str | None = None
        self.is_accepted = self._is_closed = False

    def rank(self, replicas: Collection[str], recovering: Collection[str]) -> list[str]:
        """The best counts as chosen at once, so that a burst of requests is spread."""
        self._move(None)
        ranked = self._balancer.rank(self._blocks, replicas, recovering)
        self._move(next(iter(ranked), None))
        return ranked

    def accept(self, replica: str) -> None:
        self._move(replica)
        self.is_accepted = True

    def close(self) -> None:
        self._move(None)
        self._is_closed = True

    def _move(self, replica: str | None) -> None:
        if replica != self.replica and not self._is_closed:
            source, self.replica = self.replica, replica
            self._balancer.move(self._blocks, source, replica)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _blocks_of(request: Request) -> list[int]:
    """Each stands for all tokens up to its end."""
    blocks, last = [], hash((request.key_name, request.cache_salt))
    for end in range(_BLOCK, len(request.prompt) + 1, _BLOCK):
        blocks.append(last := hash((last, request.prompt[end - _BLOCK : end])))
    return blocks
