"""One-way hand-offs of some rows for each step, such as decode activations from one stage to the next."""

from collections.abc import Sequence

import numpy as np

from ktray import _native
from ktray.exchange.mailbox import Layout, Mailbox, Slot


def link_layout(sender: str, dtype: str, shape: tuple[int, ...]) -> Layout:
    return Layout(sender, (Slot("rows", dtype, shape),))


class Link:
    """A ring of one mailbox per step in flight.

    The engine starts a step only after the one a whole ring earlier has returned, so the sender never waits.
    """

    def __init__(self, mailboxes: Sequence[Mailbox]) -> None:
        self._mailboxes = mailboxes
        self._heartbeats: list[_native.Heartbeat] = []

    def start_sending(self) -> None:
        self._heartbeats = [_native.Heartbeat(mailbox.header) for mailbox in self._mailboxes]

    def send(self, step: int, rows: np.ndarray) -> None:
        mailbox, stamp = self._slot(step)
        mailbox.arrays["rows"][: len(rows)] = rows
        mailbox.header.publish(stamp)

    def receive(self, step: int) -> np.ndarray:
        """Waits for that step's rows. The view has room for the largest batch."""
        mailbox, stamp = self._slot(step)
        mailbox.header.wait_for(stamp)
        return mailbox.arrays["rows"]

    def peek(self, step: int) -> np.ndarray:
        """Where that step's rows will be, without waiting for them."""
        return self._slot(step)[0].arrays["rows"]

    def fail(self) -> None:
        """Ends the receiver's waits with a `MailboxFailure`."""
        for mailbox in self._mailboxes:
            mailbox.close()

    def close(self) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.stop()

    def __del__(self) -> None:
        self.close()

    def _slot(self, step: int) -> tuple[Mailbox, int]:
        return self._mailboxes[step % len(self._mailboxes)], (step + 1) % 2**32
