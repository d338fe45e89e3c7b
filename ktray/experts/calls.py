"""An expert call in a mailbox: a layer's activations and routing go in, and one shard's partial sum comes out."""

from dataclasses import dataclass

import numpy as np

from ktray import _native
from ktray.exchange.mailbox import Layout, Mailbox, Slot
from ktray.messages.step import StepCost


@dataclass(frozen=True)
class ExpertCall:
    """The same call as a value, for a shard that shares no memory with the stage."""

    layer: int
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class ExpertAnswer:
    out: np.ndarray
    busy_nanoseconds: int
    experts_read: int


def call_layout(server: str, tokens: int, hidden: int, top_k: int, spin: float = 5e-6) -> Layout:
    slots = (
        Slot("x", "float32", (tokens, hidden)),
        Slot("ids", "int32", (tokens, top_k)),
        Slot("weights", "float32", (tokens, top_k)),
        Slot("out", "float32", (tokens, hidden)),
    )
    return Layout(server, slots, spin)


def shard_cost(mailboxes: list[Mailbox]) -> StepCost:
    """Of all calls so far. Shards work side by side, so the largest counts."""
    busy = max((mailbox.header.busy_nanoseconds for mailbox in mailboxes), default=0)
    read = max((mailbox.header.experts_read for mailbox in mailboxes), default=0)
    return StepCost(expert_seconds=busy / 1e9, experts_read=read)


def native_slots(mailbox: Mailbox) -> _native.ExpertSlots:
    """Valid while the caller keeps `mailbox`."""
    return _native.ExpertSlots(mailbox.header, *(array.ctypes.data for array in mailbox.arrays.values()))


def native_client(mailboxes: list[Mailbox]) -> _native.ExpertClient:
    """Valid while the caller keeps `mailboxes`."""
    arrays = mailboxes[0].arrays
    return _native.ExpertClient([*map(native_slots, mailboxes)], arrays["x"].shape[1], arrays["ids"].shape[1])
