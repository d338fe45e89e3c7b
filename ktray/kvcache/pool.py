"""Who holds which KV page. A page number means the same place on every stage."""

from ktray.messages.pages import PageGrant, PageOrder


class PagePool:
    def __init__(self, pages: int) -> None:
        # The most recently freed go out first, which keeps the touched part of a CPU stage's cache small.
        self._free = list(reversed(range(pages)))
        self._held: dict[int, list[int]] = {}

    def fill(self, order: PageOrder) -> PageGrant:
        """Declines the first want that does not fit and all after it, so small ones cannot starve a large one."""
        for owner in order.releases:
            self._free += reversed(self._held.pop(owner, []))
        granted = {}
        for owner, count in order.wants:
            if count > len(self._free):
                break
            granted[owner] = [self._free.pop() for _ in range(count)]
            self._held.setdefault(owner, []).extend(granted[owner])
        return PageGrant(granted, len(self._free))
