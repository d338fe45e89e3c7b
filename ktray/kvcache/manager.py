"""Who holds which KV page, and where each cached prefix is. It does no I/O: its grants name the copies to make.

A request gets pages for all of its tokens at once, and shares any that has the same key, even if that is not filled
yet. It then walks through them. Each is filled already, or being filled by another, who is waited for, or it claims a
run of them, to restore from a lower tier or else to compute. An owner with a claim waits for no other.
"""

import bisect
from collections.abc import Sequence
from typing import Literal

from ktray.kvcache.keys import KeyChain
from ktray.kvcache.owner import Owner
from ktray.kvcache.pool import Pool
from ktray.kvcache.tiers import LowerTiers, TierPlan
from ktray.messages.pages import CacheStats, Commit, Held, PageGrant, PageOrder, Span


class PageManager:
    def __init__(self, pages: int, tiers: TierPlan) -> None:
        self._begin(Pool(pages), tiers, Pool(tiers.slots))

    def restart(self, held: Sequence[Held] | None) -> None:
        """After a failure: forgets all owners and copies, and caches what was `held`. None means that KV was lost."""
        tiers = self._tiers.plan
        if held is None:
            self._begin(Pool(len(self._pool.holders)), tiers, Pool(tiers.slots))
            return
        self._begin(self._pool.settled(), tiers, self._tiers.host.settled())
        contents: list[tuple[bytes, int]] = []
        for each in held:
            chain = KeyChain(each.salt, each.key_name)
            chain.extend(each.tokens)
            contents += zip(chain.keys, each.pages, strict=True)
        self._pool.adopt(reversed(contents))

    def _begin(self, pool: Pool, tiers: TierPlan, host: Pool) -> None:
        self._owners: dict[int, Owner] = {}
        self._pool, self._tiers = pool, LowerTiers(tiers, host, self._owners.values())
        self._released: list[Owner] = []  # who keep their pages until these are saved
        self._claimed: set[int] = set()  # pages

    def fill(self, order: PageOrder) -> PageGrant:
        """Declines the first want that does not fit and all after it, so small ones cannot starve a large one."""
        pool, tiers = self._pool, self._tiers
        for copied in order.copied:
            tiers.finish(copied)
        for commit in order.commits:
            self._commit(self._owners[commit.owner], commit)
        for number in order.releases:
            self._release(self._owners.pop(number))
        for opening in order.openings:
            self._owners[opening.owner] = Owner(opening)
            tiers.look_up(self._owners[opening.owner])
        for owner in self._released:
            tiers.save(owner, at_once=True)
        self._free_released(unsaved_too=False)

        granted = {}
        for number, count in order.wants:
            owner = self._owners[number]
            if not self._fits(owner, count):
                self._free_released(unsaved_too=True)
                if not self._fits(owner, count):
                    break
            granted[number] = self._take(owner, count)

        spans = {}
        for number, owner in self._owners.items():
            if owner.pages and (span := self._walk(owner)) != owner.span:
                spans[number] = owner.span = span
        for owner in self._owners.values():  # after the walks, which may want the slots that these would evict
            tiers.save(owner, at_once=False)
        stats = CacheStats(len(pool.index), len(tiers.host.index), tiers.loaded, tiers.read, tiers.is_copying)
        more_coming = any(owner.is_saving for owner in self._released)
        return PageGrant(granted, spans, tiers.new_copies(), pool.available, more_coming, stats)

    def _release(self, owner: Owner) -> None:
        """Host memory may have evicted its early pages while it ran, so all are offered again."""
        if not owner.is_restoring:
            self._end_claim(owner)
        for key in reversed(owner.keys[: owner.ready]):
            self._tiers.host.touch(key)
        owner.saved = 0
        self._released.append(owner)

    def _fits(self, owner: Owner, count: int) -> bool:
        """Pages that others hold cost nothing. These begin a chain, nearly always, so a refusal need not count them."""
        pool = self._pool
        if count <= pool.available or owner.pages:
            return count <= pool.available
        shared = bisect.bisect(owner.keys, False, hi=owner.reusable, key=lambda key: not pool.is_held(key))
        return (
            count - shared <= pool.available and count - sum(map(pool.is_held, owner.keys[:shared])) <= pool.available
        )

    def _take(self, owner: Owner, count: int) -> list[int]:
        pool = self._pool
        keys = [] if owner.pages else owner.keys[: owner.reusable]
        for key in keys:  # first, so that none is evicted for another
            if key in pool.index:
                pool.hold(pool.index[key])
        for key in keys:
            if key not in pool.index:
                pool.name(pool.take(), key)
        pages = [pool.index[key] for key in keys] + [pool.take() for _ in range(count - len(keys))]
        owner.pages += pages
        return pages

    def _walk(self, owner: Owner) -> Span:
        if owner.span and (owner.span.stop is None or owner.ready < owner.claimed):
            return owner.span
        while owner.ready < owner.reusable and self._pool.filled[owner.pages[owner.ready]]:
            owner.ready += 1
        start = stop = owner.claimed = owner.ready
        if start == owner.reusable:
            return Span(start, None)
        if (source := self._source(owner, start)) == "wait":
            return Span(start, start)
        most = owner.reusable if source == "compute" else min(owner.reusable, start + self._tiers.plan.pages_per_copy)
        while stop < most and self._source(owner, stop) == source:
            stop += 1
        owner.claimed = stop
        self._claimed.update(owner.pages[start:stop])
        if source == "compute":
            return Span(start, stop if stop < owner.reusable else None)

        def end(count: int) -> None:
            owner.is_restoring = False
            self._mark_filled(owner, start + count)
            self._end_claim(owner)
            for page in reversed(owner.pages[start:stop]):
                self._pool.release(page)

        for page in owner.pages[start:stop]:  # so that the owner may leave without waiting for a disk
            self._pool.hold(page)
        owner.is_restoring = True
        self._tiers.restore(owner, range(start, stop), end)
        return Span(start, start)

    def _source(self, owner: Owner, position: int) -> Literal["wait", "host", "disk", "compute"]:
        page = owner.pages[position]
        if self._pool.filled[page] or page in self._claimed:
            return "wait"
        if self._tiers.host.has(owner.keys[position]):
            return "host"
        return "wait" if owner.awaits_disk else "disk" if position in owner.on_disk else "compute"

    def _commit(self, owner: Owner, commit: Commit) -> None:
        owner.chain.extend(commit.tokens)
        self._mark_filled(owner, commit.pages)

    def _mark_filled(self, owner: Owner, stop: int) -> None:
        for position in range(owner.ready, stop):
            page = owner.pages[position]
            self._pool.filled[page] = True
            self._pool.name(page, owner.keys[position])
            self._claimed.discard(page)
        owner.ready = max(owner.ready, stop)

    def _end_claim(self, owner: Owner) -> None:
        self._claimed.difference_update(owner.pages[owner.ready : owner.claimed])
        owner.claimed = owner.ready

    def _free_released(self, unsaved_too: bool) -> None:
        """A prefix is of no use without its beginning, so its end is left as the least recently used."""
        waiting = []
        for owner in self._released:
            if owner.is_saving or (owner.saved < owner.ready and not unsaved_too):
                waiting.append(owner)
                continue
            for position, page in reversed([*enumerate(owner.pages)]):
                if position < owner.ready:  # it may have been computed beside a twin, which may be gone by now
                    self._pool.name(page, owner.keys[position])
                    self._pool.touch(owner.keys[position])
                    self._tiers.host.touch(owner.keys[position])
                self._pool.release(page)
        self._released = waiting
