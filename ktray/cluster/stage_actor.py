"""A pipeline stage as an actor."""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import ray

from ktray.cluster.mailboxes import MailboxHolder
from ktray.cluster.member import WATCH_THREAD, Watched
from ktray.cluster.reporter import Reporter
from ktray.cluster.shard_actor import call_remote_shard
from ktray.errors import UnavailableError
from ktray.exchange.link import Link
from ktray.exchange.mailbox import Layout, Mailbox, MailboxFailure
from ktray.exchange.steps import StepChannel, channel_layouts
from ktray.experts import pinning
from ktray.experts.relay import Relay
from ktray.experts.slices import SliceFile
from ktray.messages.extras import Guidance
from ktray.messages.progress import Note, Progress
from ktray.messages.rates import Rates
from ktray.messages.step import StepPlan, StepResult
from ktray.planner.plan import DeploymentPlan

_DEVICE_THREAD, _PAGE_THREAD, _GUIDE_THREADS = "device", "pages", "guides"
_COMPILERS = 4  # so that small grammars can pass a large one


def stage_options(plan: DeploymentPlan) -> dict[str, Any]:
    """A thread for each step that may come as a call, and one for other calls."""
    groups = {_DEVICE_THREAD: 1, _PAGE_THREAD: 1, _GUIDE_THREADS: _COMPILERS, WATCH_THREAD: 1}
    return {"max_concurrency": plan.steps_in_flight + 1, "concurrency_groups": groups}


class StageActor(MailboxHolder, Watched):
    """One thread does everything on the device, `run` in the end. One copies pages, and others answer calls."""

    def __init__(self, plan: DeploymentPlan, index: int) -> None:
        super().__init__()
        self._plan, self._index = plan, index
        self._mailboxes: list[Mailbox] = []
        self._relays: list[Relay] = []
        self._links: list[Link] = []
        self._epoch: int | None = None  # while it takes work
        self._copying = threading.Lock()
        gpu = plan.stages[index].gpu
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid if gpu else ""

    @ray.method(concurrency_group=WATCH_THREAD)
    def ping(self) -> None:
        """Returning is the answer."""

    def connect_shards(self, shards: list[Any]) -> None:
        """After a failure it offers the same mailboxes again, since its captured steps hold their addresses."""
        own, self._mailboxes = self._plan.stages[self._index], []
        for actor, number in zip(shards, self._plan.shards_of(self._index), strict=True):
            near = actor if own.host == own.expert_host else None
            mailbox, shared = self._offer(near, f"stage {self._index} to {number}", self._plan.shards[number].layout)
            self._mailboxes.append(mailbox)
            if not shared:
                self._relays.append(Relay(mailbox, partial(call_remote_shard, actor)))

    @ray.method(concurrency_group=_DEVICE_THREAD)
    def cannot_pin_model_file(self) -> bool:
        """Whether its GPU is to read experts from the model's file, and the driver refuses to pin that."""
        plan = self._plan
        if not plan.stages[self._index].pinned_layers or len(plan.shards_of(self._index)) > 1:
            return False
        return pinning.refuses_read_only(plan.open_model().experts(plan.host_layers_of(self._index)[0])[0].gate)

    @ray.method(concurrency_group=_DEVICE_THREAD)
    def load(self, report: Reporter) -> None:
        from ktray.stage.stage import Stage  # the engine imports this module too, and needs no torch

        task = f"Loading stage {self._index}"
        self._stage = Stage(self._plan, self._index, self._mailboxes, lambda done: report(Progress(task, done)))

    @ray.method(concurrency_group=_DEVICE_THREAD)
    def attach_experts(self, slices: list[SliceFile | None], report: Reporter) -> Rates:
        device = self._stage.device
        rates = device.exchange.attach(slices)
        for note in (*device.notes, *device.exchange.notes):
            report(Note(note))
        return rates

    def link_to(self, receiver: Any) -> bool:
        """Whether the link could be made. Without a receiver, the stage is linked to itself."""
        layout, ring = self._plan.link_layout(self._index), range(self._plan.steps_in_flight)
        offers = [self._offer(receiver, f"link {slot}", layout) for slot in ring]
        if receiver is not None:
            if not all(shared for _, shared in offers):
                return False
            ray.get(receiver.accept_link.remote())
        self._links.append(link := Link([mailbox for mailbox, _ in offers]))
        link.start_sending()
        self._stage.link_out = link
        if receiver is None:
            self._stage.link_in = link
        return True

    def accept_link(self) -> None:
        self._stage.link_in = link = Link(self._accepted_as("link"))
        self._links.append(link)

    def accept_channel(self, shared: bool, epoch: int) -> None:
        """If the engine shares no memory with the stage, every step comes as a call."""
        from ktray.stage.loop import StepLoop

        layouts = channel_layouts(self._plan.steps_in_flight)
        channel = StepChannel(self._accepted_as("channel") if shared else [*map(Mailbox, layouts)])
        self._loop, self._epoch = StepLoop(self._stage, channel), epoch

    @ray.method(concurrency_group=_DEVICE_THREAD)
    def run(self) -> str:
        """Returns why it had to stop, if that was for another's failure. After its own, it raises."""
        # Only now, since threads that start later inherit the calling thread's CPU.
        if (own := self._plan.stages[self._index]).cpus and own.binds:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, own.cpus[:1])
        try:
            self._loop.run()
        except MailboxFailure as failure:
            self._stage.settle()
            return str(failure)

    @ray.method(concurrency_group=WATCH_THREAD)
    def halt(self) -> None:
        """Ends every wait, also a GPU's, and refuses further work."""
        if self._epoch is not None:
            self._epoch = None
            self._loop.stop()
        for mailbox in self._mailboxes:
            mailbox.close()
        for link in self._links:
            link.fail()

    def disconnect(self) -> None:
        """Once `run` has returned. It waits for a copy that has begun."""
        while self._relays:
            self._relays.pop().close()
        while self._links:
            self._links.pop().close()
        with self._copying:
            self._stage.link_in = self._stage.link_out = None

    @ray.method(num_returns=2)
    def step(
        self, epoch: int, data: bytes, residual: np.ndarray | None, *sampled: StepResult
    ) -> tuple[StepResult, np.ndarray | None]:
        """Two objects, so that the engine never fetches the residual stream."""
        loop = self._loop
        self._check(epoch)
        return loop.call(StepPlan.decode(data), residual, sampled)

    @ray.method(concurrency_group=_PAGE_THREAD)
    def save_pages(self, epoch: int, pages: Sequence[int], slots: Sequence[int]) -> None:
        with self._copy(epoch):
            self._stage.pages.save(pages, slots)

    @ray.method(concurrency_group=_PAGE_THREAD)
    def load_pages(self, epoch: int, pages: Sequence[int], slots: Sequence[int]) -> None:
        with self._copy(epoch):
            self._stage.pages.load(pages, slots)

    @ray.method(concurrency_group=_PAGE_THREAD)
    def fetch_pages(self, epoch: int, slots: Sequence[int]) -> np.ndarray:
        with self._copy(epoch):
            return self._stage.pages.fetch(slots)

    @ray.method(concurrency_group=_PAGE_THREAD)
    def put_pages(self, epoch: int, pages: Sequence[int], records: np.ndarray) -> None:
        with self._copy(epoch):
            self._stage.pages.put(pages, records)

    @ray.method(concurrency_group=_GUIDE_THREADS)
    def open_guide(self, epoch: int, guidance: Guidance) -> str | None:
        self._check(epoch)
        return self._stage.sampler.guides.open(guidance)

    @ray.method(concurrency_group=_GUIDE_THREADS)
    def close_guide(self, epoch: int, guide: int) -> None:
        self._check(epoch)
        self._stage.sampler.guides.close(guide)

    def gpu_bytes(self) -> int:
        import torch

        gpu = self._plan.stages[self._index].gpu
        return max(0, gpu.free_bytes - torch.cuda.mem_get_info()[0]) if gpu else 0

    def _check(self, epoch: int) -> None:
        if epoch != self._epoch:
            raise UnavailableError(f"stage {self._index} was halted")

    @contextlib.contextmanager
    def _copy(self, epoch: int) -> Iterator[None]:
        with self._copying:
            self._check(epoch)
            yield

    def _accepted_as(self, kind: str) -> list[Mailbox]:
        return [mailbox for name, mailbox in self.accepted.items() if name.startswith(kind)]

    def _offer(self, peer: Any, name: str, layout: Layout) -> tuple[Mailbox, bool]:
        return self.offer(peer if self._plan.settings.shared_memory else None, name, layout)
