"""A stage's side of the expert exchange. The model sees this interface, however the shards are reached."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from ktray.exchange.mailbox import Mailbox
from ktray.experts.calls import native_client, shard_cost
from ktray.experts.slices import SliceFile
from ktray.messages.rates import Rates
from ktray.messages.step import StepCost
from ktray.ops.cpu import CpuOps

Meanwhile = Callable[[], None] | None


class ExpertClient(Protocol):
    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        """Add the routed experts' weighted results. `meanwhile` runs while the shards compute."""


class ExpertExchange(ExpertClient, Protocol):
    notes: list[str]  # for the user

    def attach(self, slices: Sequence[SliceFile | None]) -> Rates:
        """Call it before the first step, when the shards are serving and no other stage is at work."""

    def step(self, captured: bool, layers: range, tokens: int = 0) -> AbstractContextManager[None]:
        """Surrounds a forward pass through `layers`, which has finished without error once this ends.

        Given the number of `tokens`, it may begin long copies to the device, which later ones would queue behind.
        On the way out it does its own work while the device computes, so do not wait for the device inside.
        """

    def cost(self) -> StepCost:
        """Of all steps so far, without their `seconds`."""

    def close(self) -> None:
        """Must be called before the mailboxes are released."""


class NoExperts:
    """Leaves the routed experts out, for a warm-up that concerns only the stage's own device."""

    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        if meanwhile:
            meanwhile()


class CpuExpertClient:
    def __init__(self, mailboxes: list[Mailbox], ops: CpuOps) -> None:
        self._mailboxes, self._pool = mailboxes, ops.pool
        self.notes: list[str] = []
        if mailboxes:  # a dense model has none, and makes no call
            self._client = native_client(mailboxes)

    def attach(self, slices: Sequence[SliceFile | None]) -> Rates:
        return Rates()

    @contextmanager
    def step(self, captured: bool, layers: range, tokens: int = 0) -> Iterator[None]:
        yield

    def cost(self) -> StepCost:
        cost = shard_cost(self._mailboxes)
        return replace(cost, exchange_seconds=self._client.seconds - cost.expert_seconds) if self._mailboxes else cost

    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        # Stage and shards have the same cores here, so running side by side would gain nothing.
        if meanwhile:
            meanwhile()
        self._client.send(self._pool, layer, len(x), x.data_ptr(), ids.data_ptr(), weights.data_ptr())
        self._client.receive(len(x), residual.data_ptr())

    def close(self) -> None:
        """There is nothing to release."""
