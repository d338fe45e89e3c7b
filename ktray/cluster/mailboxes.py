"""Mailboxes in Ray's object store."""

from typing import Any

import ray

from ktray.exchange.mailbox import Layout, Mailbox


class MailboxHolder:
    """The part of an actor that shares mailboxes with other actors."""

    def __init__(self) -> None:
        self.accepted: dict[str, Mailbox] = {}
        self._offered: dict[str, tuple[Mailbox, ray.ObjectRef[Any] | None]] = {}
        self._references: dict[str, ray.ObjectRef[Any]] = {}  # of those accepted

    def offer(self, peer: Any, name: str, layout: Layout) -> tuple[Mailbox, bool]:
        """A mailbox, and whether `peer`, another holder, shares its memory and has accepted it.

        Without a peer it is private. A name that was offered before gives the same mailbox, reset.
        """
        if name not in self._offered:
            # Only `ray.put` is sure to reach the store; a small return value would be a private copy.
            reference = None if peer is None else ray.put(layout.blank())
            self._offered[name] = Mailbox(layout, None if reference is None else ray.get(reference)), reference
        mailbox, reference = self._offered[name]
        mailbox.reset()
        if peer is None:
            return mailbox, False
        ray.get(peer.attach.remote(name, [reference], layout))
        shared = mailbox.is_shared(lambda: ray.get(peer.answer_handshake.remote(name)))
        if not shared:
            ray.get(peer.detach.remote(name))
        return mailbox, shared

    def attach(self, name: str, reference: list[ray.ObjectRef[Any]], layout: Layout) -> None:
        """The reference is in a list, or Ray would pass the value instead."""
        self.accepted[name], self._references[name] = Mailbox(layout, ray.get(reference[0])), reference[0]

    def answer_handshake(self, name: str) -> tuple[int, int]:
        return self.accepted[name].answer_handshake()

    def detach(self, name: str) -> None:
        del self.accepted[name], self._references[name]
