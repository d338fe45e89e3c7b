"""An expert shard as an actor, and the calls that reach it from another node."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from ktray.cluster.failures import explain
from ktray.cluster.mailboxes import MailboxHolder
from ktray.cluster.member import WATCH_THREAD, Watched
from ktray.errors import UnavailableError
from ktray.experts.calls import ExpertAnswer, ExpertCall
from ktray.experts.shard import ExpertShard
from ktray.experts.slices import SliceFile
from ktray.messages.rates import Rates
from ktray.planner.plan import DeploymentPlan


@dataclass(frozen=True)
class ShardWork:
    shard: int
    seconds: float
    bytes_read: float


def shard_options(plan: DeploymentPlan) -> dict[str, Any]:
    """A thread for each stage's calls, and one for others."""
    return {"max_concurrency": len(plan.stages) + 1, "concurrency_groups": {WATCH_THREAD: 1}}


class ShardActor(MailboxHolder, Watched):
    def __init__(self, plan: DeploymentPlan, index: int) -> None:
        super().__init__()
        self._plan, self._index, self._own = plan, index, plan.shards[index]
        layer_bytes = statistics.mean(plan.sizes.experts[layer] for layer in plan.layers_on(self._own.host))
        self._slice_bytes = layer_bytes / plan.model.routing.experts / self._own.count
        self._reported: tuple[float, int] | None = None  # while it serves

    def open(self, inherited: SliceFile | None, always_copies: bool) -> None:
        self._experts = functools.lru_cache(1)(self._plan.open_model().experts)  # asked for again with each part
        self._shard = ExpertShard(self._own, inherited, always_copies)

    def add_experts(self, layer: int, part: slice) -> None:
        self._shard.add_experts(layer, self._experts(layer)[part])

    def drop_file_pages(self, layer: int, part: slice) -> None:
        self._shard.drop_file_pages(self._experts(layer)[part])

    def finish_layer(self, layer: int) -> None:
        self._shard.finish_layer(layer)

    def placement_note(self) -> str | None:
        return self._shard.placement_note()

    def measure(self) -> Rates:
        return self._shard.measure()

    def serve(self) -> SliceFile | None:
        self._shard.serve([*self.accepted.values()])
        self._reported = 0.0, 0
        return self._shard.slice_file()

    def halt(self) -> None:
        if self._reported:
            self._reported = None
            self._shard.close()

    def call(self, call: ExpertCall) -> ExpertAnswer:
        return self._shard.call(call)

    @ray.method(concurrency_group=WATCH_THREAD)
    def is_alive(self) -> None:
        """Returning is the answer."""

    @ray.method(concurrency_group=WATCH_THREAD)
    def ping(self) -> ShardWork | None:
        """What it has done since the last."""
        if not (before := self._reported):
            return None
        seconds, experts = work = self._shard.work()
        if self._reported is not before:  # it was halted meanwhile
            return None
        self._reported = work
        return ShardWork(self._index, max(0, seconds - before[0]), max(0, experts - before[1]) * self._slice_bytes)


def call_remote_shard(shard: Any, call: ExpertCall, alive: Callable[[], None]) -> ExpertAnswer:
    """A slow call is backed by others, which stand in for the mailbox's heartbeat."""
    try:
        answer = shard.call.remote(call)
        while True:
            try:
                return ray.get(answer, timeout=1)
            except GetTimeoutError:
                ray.get(shard.is_alive.remote())
                alive()
    except RayError as error:
        raise UnavailableError(explain(error, "its actor")) from None
