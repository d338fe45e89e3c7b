"""A request, as the KV-cache manager knows it."""

import time

from ktray.attention.spec import PAGE_SIZE
from ktray.kvcache.keys import KeyChain
from ktray.messages.pages import Opening, Span


class Owner:
    """Its counts are of pages, from its first."""

    def __init__(self, opening: Opening) -> None:
        self.chain = KeyChain(opening.salt, opening.key_name)
        self.chain.extend(opening.tokens)
        self.keys = self.chain.keys
        self.used_at = time.time_ns()
        self.reusable = (len(opening.tokens) // 4 - 1) // PAGE_SIZE  # the last token is computed, for its logits
        if opening.most_cached is not None:
            self.reusable = min(self.reusable, opening.most_cached)
        self.pages: list[int] = []
        self.ready = 0  # hold their KV
        self.claimed = 0  # up to here from `ready`, it is filling them, and nobody else may
        self.saved = 0  # have been offered to the lower tiers
        self.span: Span | None = None  # as the engine last heard
        self.is_restoring = self.is_saving = False  # a copy is under way
        self.on_disk: set[int] = set()  # positions
        self.awaits_disk = False  # to say which
        self.disk_misses = 0
