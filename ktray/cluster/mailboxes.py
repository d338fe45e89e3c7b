"""Mailboxes in Ray's object store."""

from typing import Any

import ray

from ktray.exchange.mailbox import Layout, Mailbox


class MailboxHolder:
    """The part of an actor that shares mailboxes with other actors."""

    def __init__(self) -> None:
        self.accepted: dict[str, Mailbox] = {}
        self._references: list[ray.ObjectRef[Any]] = []

    def offer(self, peer: Any, name: str, layout: Layout) -> tuple[Mailbox, bool]:
        """A new mailbox, and whether `peer`, another holder, shares its memory and has accepted it."""
        # Only `ray.put` is sure to reach the store; a small return value would be a private copy.
        reference = ray.put(layout.blank())
        mailbox = self._map(reference, layout)
        ray.get(peer.attach.remote(name, [reference], layout))
        shared = mailbox.is_shared(lambda: ray.get(peer.answer_handshake.remote(name)))
        if not shared:
            ray.get(peer.detach.remote(name))
        return mailbox, shared

    def attach(self, name: str, reference: list[ray.ObjectRef[Any]], layout: Layout) -> None:
        """The reference is in a list, or Ray would pass the value instead."""
        self.accepted[name] = self._map(reference[0], layout)

    def answer_handshake(self, name: str) -> tuple[int, int]:
        return self.accepted[name].answer_handshake()

    def detach(self, name: str) -> None:
        del self.accepted[name]

    def _map(self, reference: ray.ObjectRef[Any], layout: Layout) -> Mailbox:
        self._references.append(reference)
        return Mailbox(layout, ray.get(reference))
