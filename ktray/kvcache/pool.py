"""The places of one tier, pages or slots: who holds them, what they hold, and which goes next."""

from collections import OrderedDict
from collections.abc import Iterable


class Pool:
    """A place that is named and filled stays cached after its last holder, until it is the least recently used.

    All but `settled` and `adopt` take constant time.
    """

    def __init__(self, size: int) -> None:
        self.index: dict[bytes, int] = {}  # a place is named before it is filled, so that it is filled only once
        self.holders = [0] * size
        self.filled = [False] * size
        self._keys: list[bytes | None] = [None] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        place = self._empty.pop() if self._empty else self._idle.popitem(last=False)[0]
        self._clear(place)
        self.holders[place] = 1
        return place

    def name(self, place: int, key: bytes) -> None:
        """Does nothing if the key has a place already."""
        if self.index.setdefault(key, place) == place:
            self._keys[place] = key

    def hold(self, place: int) -> None:
        self.holders[place] += 1
        self._idle.pop(place, None)

    def release(self, place: int) -> None:
        assert self.holders[place] > 0
        self.holders[place] -= 1
        if self.holders[place]:
            return
        if self.filled[place] and self._keys[place]:
            self._idle[place] = None
        else:
            self._clear(place)
            self._empty.append(place)

    def has(self, key: bytes) -> bool:
        return key in self.index and self.filled[self.index[key]]

    def is_held(self, key: bytes) -> bool:
        return key in self.index and self.holders[self.index[key]] > 0

    def touch(self, key: bytes) -> None:
        if (place := self.index.get(key, -1)) in self._idle:
            self._idle.move_to_end(place)

    def settled(self) -> "Pool":
        """With all that is cached in this one, and no holders. What was held is the most recently used."""
        pool, held = Pool(len(self.holders)), [place for place, holders in enumerate(self.holders) if holders]
        pool.adopt((key, place) for place in (*self._idle, *held) if (key := self._keys[place]) and self.filled[place])
        return pool

    def adopt(self, contents: Iterable[tuple[bytes, int]]) -> None:
        """Caches places that are filled already, the least recently used first. Nothing may be held."""
        for key, place in contents:
            if key not in self.index:
                self.name(place, key)
                self.filled[place], self._idle[place] = True, None
            self.touch(key)
        self._empty = [place for place in self._empty if not self.filled[place]]

    def _clear(self, place: int) -> None:
        if key := self._keys[place]:
            del self.index[key]
        self._keys[place], self.filled[place] = None, False
