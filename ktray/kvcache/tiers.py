"""Host memory and the disk: decides the copies to them and from them, and holds their slots meanwhile.

Pages are written through soon after they are full, so that evicting one never needs a copy. The disk is written from
slots, so a slow one holds up no page.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from ktray.kvcache.owner import Owner
from ktray.kvcache.pool import Pool
from ktray.messages.copies import Copied, Copy
from ktray.planner.plan import DeploymentPlan

_WORTH_SAVING = 16  # pages; a copy is a call to every stage, which decoding should seldom pay for
_DISTRUST = 4  # each miss writes off this many times more pages, or a damaged folder would cost a step for every page


@dataclass(frozen=True)
class TierPlan:
    slots: int = 0
    keeps_slots: bool = True  # if not, they serve only as the way to the disk
    has_disk: bool = False
    pages_per_copy: int = 1

    @classmethod
    def of(cls, plan: DeploymentPlan) -> "TierPlan":
        return cls(plan.host_slots, bool(plan.ram_pages), plan.has_disk_tier, plan.pages_per_copy)


class LowerTiers:
    def __init__(self, plan: TierPlan, host: Pool, owners: Collection[Owner]) -> None:
        """`owners` is a live view of those that may want pages from the disk."""
        self.plan, self.host, self._owners = plan, host, owners
        self.loaded = self.read = 0
        self._unwritten = 0  # slots that are held for the disk
        self._numbers = itertools.count()
        self._new: list[Copy] = []
        self._endings: dict[int, Callable[[tuple[bool, ...]], None]] = {}

    @property
    def is_copying(self) -> bool:
        return bool(self._endings)

    def new_copies(self) -> tuple[Copy, ...]:
        copies, self._new = tuple(self._new), []
        return copies

    def finish(self, copied: Copied) -> None:
        self._endings.pop(copied.number)(copied.found)

    def look_up(self, owner: Owner) -> None:
        def end(found: tuple[bool, ...]) -> None:
            owner.on_disk.update(itertools.compress(itertools.count(), found))
            owner.awaits_disk = False

        if self.plan.has_disk and owner.keys:
            owner.awaits_disk = True
            self._start(end, "find", keys=tuple(owner.keys), used_at=owner.used_at)

    def restore(self, owner: Owner, positions: range, then: Callable[[int], None]) -> None:
        """From host memory if the first is there, else from disk. `then` is told how many arrived."""
        part = slice(positions.start, positions.stop)
        pages, keys = tuple(owner.pages[part]), tuple(owner.keys[part])

        def end_load(_: object) -> None:
            self._release(slots)
            self.loaded += len(slots)
            then(len(slots))

        def end_read(found: tuple[bool, ...]) -> None:
            count = (*found, False).index(False)
            self.read += count
            if count < len(keys):
                owner.on_disk.difference_update(
                    range(positions[count], len(owner.keys))[: _DISTRUST**owner.disk_misses]
                )
                owner.disk_misses += 1
            then(count)

        if self.host.has(keys[0]):
            slots = tuple(self.host.index[key] for key in keys)
            for slot in slots:
                self.host.hold(slot)
            self._start(end_load, "load", pages=pages, slots=slots)
        else:
            self._start(end_read, "read", pages=pages, keys=keys)

    def save(self, owner: Owner, at_once: bool) -> None:
        """Starts on the owner's next unsaved pages, as far as there are slots. It must hold them while `is_saving`."""
        if not self.plan.slots:
            owner.saved = owner.ready
        if owner.is_saving or owner.awaits_disk or owner.ready - owner.saved < (1 if at_once else _WORTH_SAVING):
            return
        saves: dict[int, int] = {}  # slots by position; each entry of both holds its slot
        writes: dict[int, int] = {}
        host = self.host
        while owner.saved < owner.ready and len(saves) < self.plan.pages_per_copy:
            position, key = owner.saved, owner.keys[owner.saved]
            is_due = self._disk_has_room() and position not in owner.on_disk
            # Of a prefix that is longer than the tier, the beginning is of use and the end is not.
            if key not in host.index and (is_due or (self.plan.keeps_slots and position < self.plan.slots)):
                if not host.available:
                    break
                saves[position] = host.take()
                if self.plan.keeps_slots:
                    host.name(saves[position], key)
            # A slot that another owner is saving is written by that one.
            if is_due and (position in saves or host.has(key)):
                writes[position] = saves[position] if position in saves else host.index[key]
                host.hold(writes[position])
                owner.on_disk.add(position)
                self._unwritten += 1
            owner.saved += 1

        def end(_: object) -> None:
            for slot in saves.values():
                host.filled[slot] = True
            self._release(tuple(saves.values()))
            owner.is_saving = False
            self._write(owner, writes)

        if saves:
            owner.is_saving = True
            self._start(end, "save", pages=tuple(owner.pages[i] for i in saves), slots=tuple(saves.values()))
        else:
            self._write(owner, writes)

    def _disk_has_room(self) -> bool:
        """A disk that falls behind misses pages until their next use, or it would take over host memory."""
        plan = self.plan
        return plan.has_disk and (
            not plan.keeps_slots or self._unwritten < max(plan.slots // 2, 2 * plan.pages_per_copy)
        )

    def _write(self, owner: Owner, writes: dict[int, int]) -> None:
        slots, keys = tuple(writes.values()), tuple(owner.keys[position] for position in writes)

        def end(_: object) -> None:
            self._release(slots)
            self._unwritten -= len(slots)
            for other, (position, key) in itertools.product(self._owners, zip(writes, keys, strict=True)):
                if other.keys[position : position + 1] == [key]:  # it may have asked the disk before this
                    other.on_disk.add(position)

        if writes:
            self._start(end, "write", slots=slots, keys=keys, positions=tuple(writes), used_at=owner.used_at)

    def _release(self, slots: tuple[int, ...]) -> None:
        for slot in slots:
            self.host.release(slot)

    def _start(self, end: Callable[[tuple[bool, ...]], None], kind: Any, **details: Any) -> None:
        self._new.append(copy := Copy(next(self._numbers), kind, **details))
        self._endings[copy.number] = end
