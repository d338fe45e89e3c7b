"""The actors of one model replica: thin shells around classes that know nothing of Ray."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError

from ktray.cluster.failures import explain
from ktray.cluster.mailboxes import MailboxHolder
from ktray.cluster.reporter import Reporter
from ktray.errors import UnavailableError
from ktray.exchange.link import Link
from ktray.exchange.mailbox import Layout, Mailbox
from ktray.exchange.steps import StepChannel, channel_layouts
from ktray.experts.calls import ExpertAnswer, ExpertCall
from ktray.experts.relay import Relay
from ktray.experts.shard import ExpertShard
from ktray.experts.slices import SliceFile
from ktray.messages.extras import Guidance
from ktray.messages.progress import Note, Progress
from ktray.messages.rates import Rates
from ktray.messages.step import StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan

DEVICE_THREAD, PAGE_THREAD, GUIDE_THREADS = "device", "pages", "guides"  # a stage's concurrency groups


class ShardActor(MailboxHolder):
    """Runs two calls at once, so that `ping` is answered during a long `call`."""

    def __init__(self, plan: DeploymentPlan, index: int) -> None:
        super().__init__()
        self._plan, self._index = plan, index

    def open(self) -> None:
        self._experts = functools.lru_cache(1)(self._plan.open_model().experts)  # asked for again with each part
        self._shard = ExpertShard(self._plan.shards[self._index])

    def add_experts(self, layer: int, part: slice) -> None:
        self._shard.add_experts(self._experts(layer)[part])

    def drop_file_pages(self, layer: int, part: slice) -> None:
        self._shard.drop_file_pages(self._experts(layer)[part])

    def finish_layer(self, layer: int) -> None:
        self._shard.finish_layer(layer)

    def measure(self) -> Rates:
        return self._shard.measure()

    def serve(self) -> SliceFile | None:
        self._shard.serve([*self.accepted.values()])
        return self._shard.slice_file()

    def call(self, call: ExpertCall) -> ExpertAnswer:
        return self._shard.call(call)

    def ping(self) -> None:
        """Returning is the answer."""


class StageActor(MailboxHolder):
    """One thread does everything on the device, `run` in the end. One copies pages, and others answer calls."""

    def __init__(self, plan: DeploymentPlan, index: int) -> None:
        super().__init__()
        self._plan, self._index = plan, index
        self._mailboxes: list[Mailbox] = []
        self._relays: list[Relay] = []
        gpu = plan.stages[index].gpu
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""

    def connect_shards(self, shards: list[Any]) -> None:
        for shard, plan in zip(shards, self._plan.shards, strict=True):
            mailbox, shared = self._offer(shard, f"stage {self._index}", plan.layout)
            self._mailboxes.append(mailbox)
            if not shared:
                self._relays.append(Relay(mailbox, partial(_call_remote_shard, shard)))

    @ray.method(concurrency_group=DEVICE_THREAD)
    def load(self, report: Reporter) -> None:
        from ktray.stage.stage import Stage  # the engine imports this module too, and needs no torch

        task = f"Loading stage {self._index}"
        self._stage = Stage(self._plan, self._index, self._mailboxes, lambda done: report(Progress(task, done)))

    @ray.method(concurrency_group=DEVICE_THREAD)
    def attach_experts(self, slices: list[SliceFile | None], report: Reporter) -> Rates:
        rates = self._stage.device.exchange.attach(slices)
        for note in self._stage.device.exchange.notes:
            report(Note(note))
        return rates

    def link_to(self, receiver: Any) -> bool:
        """Whether the link could be made. Without a receiver, the stage is linked to itself."""
        layout, ring = self._plan.link_layout(self._index), range(self._plan.steps_in_flight)
        if receiver is None:
            link = self._stage.link_in = Link([Mailbox(layout) for _ in ring])
        else:
            offers = [self._offer(receiver, f"link {slot}", layout) for slot in ring]
            if not all(shared for _, shared in offers):
                return False
            ray.get(receiver.accept_link.remote())
            link = Link([mailbox for mailbox, _ in offers])
        link.start_sending()
        self._stage.link_out = link
        return True

    def accept_link(self) -> None:
        self._stage.link_in = Link(self._accepted_as("link"))

    def accept_channel(self, shared: bool) -> None:
        """If the engine shares no memory with the stage, every step comes as a call."""
        from ktray.stage.loop import StepLoop

        layouts = channel_layouts(self._plan.steps_in_flight)
        channel = StepChannel(self._accepted_as("channel") if shared else [*map(Mailbox, layouts)])
        self._loop = StepLoop(self._stage, channel)

    @ray.method(concurrency_group=DEVICE_THREAD)
    def run(self) -> None:
        """Never returns. Its error, or the actor's death, is how the engine learns of a failed step."""
        # Only now, since threads that start later inherit the calling thread's CPU.
        if cpus := self._plan.stages[self._index].cpus:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, cpus[:1])
        self._loop.run()

    @ray.method(num_returns=2)
    def step(
        self, data: bytes, residual: np.ndarray | None, *sampled: StepResult
    ) -> tuple[StepResult, np.ndarray | None]:
        """Two objects, so that the engine never fetches the residual stream."""
        return self._loop.call(StepPlan.decode(data), residual, sampled)

    @ray.method(concurrency_group=PAGE_THREAD)
    def save_pages(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        self._stage.pages.save(pages, slots)

    @ray.method(concurrency_group=PAGE_THREAD)
    def load_pages(self, pages: Sequence[int], slots: Sequence[int]) -> None:
        self._stage.pages.load(pages, slots)

    @ray.method(concurrency_group=PAGE_THREAD)
    def fetch_pages(self, slots: Sequence[int]) -> np.ndarray:
        return self._stage.pages.fetch(slots)

    @ray.method(concurrency_group=PAGE_THREAD)
    def put_pages(self, pages: Sequence[int], records: np.ndarray) -> None:
        self._stage.pages.put(pages, records)

    @ray.method(concurrency_group=GUIDE_THREADS)
    def open_guide(self, guidance: Guidance) -> str | None:
        return self._stage.sampler.guides.open(guidance)

    @ray.method(concurrency_group=GUIDE_THREADS)
    def close_guide(self, guide: int) -> None:
        self._stage.sampler.guides.close(guide)

    def gpu_bytes(self) -> int:
        import torch

        gpu = self._plan.stages[self._index].gpu
        return max(0, gpu.free_bytes - torch.cuda.mem_get_info()[0]) if gpu else 0

    def _accepted_as(self, kind: str) -> list[Mailbox]:
        return [mailbox for name, mailbox in self.accepted.items() if name.startswith(kind)]

    def _offer(self, peer: Any, name: str, layout: Layout) -> tuple[Mailbox, bool]:
        return self.offer(peer, name, layout) if self._plan.settings.shared_memory else (Mailbox(layout), False)


def _call_remote_shard(shard: Any, call: ExpertCall, alive: Callable[[], None]) -> ExpertAnswer:
    """Ray never notices a hung actor, so a slow call is backed by pings, which stand in for the heartbeat."""
    try:
        answer = shard.call.remote(call)
        while not ray.wait([answer], timeout=1)[0]:
            ray.get(shard.ping.remote())
            alive()
        return ray.get(answer)
    except RayError as error:
        raise UnavailableError(explain(error, "its actor")) from None
