"""One NUMA node's share of the routed experts, and the threads that serve it."""

import contextlib
import math
import os
import threading
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ktray import _native
from ktray.errors import PlanError
from ktray.exchange.mailbox import Layout, Mailbox
from ktray.experts.calls import ExpertAnswer, ExpertCall, native_slots
from ktray.experts.kernel import ExpertKernel
from ktray.experts.numa import NodePlacement, home_node
from ktray.experts.slices import Expert, InheritedSlices, SliceFile, SliceMemory, slice_expert
from ktray.messages.rates import Rates
from ktray.weights.pages import drop_pages, read_in

_MEASURING_SECONDS = 0.15
_MEASURED_TOKENS = 256


@dataclass(frozen=True)
class ShardPlan:
    index: int  # among the `count` on its host, which share each expert
    count: int
    cpus: tuple[int, ...]  # one for each thread
    shares_cores: bool  # with a stage or another shard, so waiting threads must not spin
    layout: Layout  # of its mailboxes
    expert_bytes: int  # of all shards on its host together
    from_disk: bool = False  # experts stay in the mapped file, and are read when a token needs them
    idlers: bool = False
    host: int = 0  # among the plan's
    binds: bool = True  # its threads to `cpus`, which it does not if another deployment has them


class ExpertShard:
    """Add the layers, then `serve`. After `close` it may serve again."""

    _server: _native.ExpertServer | None = None
    _memory: SliceMemory | None = None

    def __init__(self, plan: ShardPlan, inherited: SliceFile | None = None, always_copies: bool = False) -> None:
        """`always_copies` is for a GPU whose driver cannot pin the model's file, but can pin the copies."""
        self._plan, self._inherited = plan, inherited and InheritedSlices(inherited)
        self._always_copies = always_copies
        node = home_node(plan.cpus) if plan.binds and not plan.from_disk else None
        self._placement = None if node is None else NodePlacement(node)
        self._mailboxes: list[Mailbox] = []
        self._unfinished: list[Expert] = []
        # Calls from other nodes go through a mailbox as well, so that only the pinned threads compute.
        self._remote = Mailbox(plan.layout)
        self._remote_lock = threading.Lock()
        max_tokens, hidden = self._remote.arrays["x"].shape
        top_k = self._remote.arrays["ids"].shape[1]
        self._kernel = ExpertKernel(pool_cpus(plan.cpus, plan.binds), plan.shares_cores, hidden, top_k, max_tokens)
        if plan.idlers:
            self._kernel.native.pool.start_idlers()

    def add_experts(self, layer: int, experts: Sequence[Expert]) -> None:
        """The next of a layer's experts, until `finish_layer`.

        A lone shard usually reads the mapped file in place; one of several copies its slices to its own node.
        """
        plan, first = self._plan, len(self._unfinished)
        if plan.from_disk:
            check_from_disk(experts)
        held = [slice_expert(expert, i, plan.index, plan.count) for i, expert in enumerate(experts, first)]
        if self._inherited and layer in self._inherited.file.offsets:
            self._unfinished += self._inherited.find(layer, first, held)
            return
        with _running_on(plan.cpus):
            if self._placement:
                self._placement.make_room([*chain(*experts)])
            if not plan.from_disk:
                read_in(chain(*experts))  # whole, since a slice is thousands of short pieces of the file
            if self._copies(experts):
                self._memory = self._memory or SliceMemory(plan.expert_bytes)
                held = self._memory.copy(held)
            if self._placement:
                self._placement.migrate([*chain(*held)])
        self._unfinished += held

    def finish_layer(self, layer: int) -> None:
        gate, up, down = zip(*self._unfinished, strict=True)
        self._kernel.add_layer(layer, gate, up, down)
        if self._memory:
            self._memory.finish_layer(layer)
        self._last, self._unfinished = (layer, self._unfinished), []

    def drop_file_pages(self, experts: Sequence[Expert]) -> None:
        """Call it once every shard has added them, so that the shards share one read."""
        if self._copies(experts):
            drop_pages(chain(*experts))

    def _copies(self, experts: Sequence[Expert]) -> bool:
        if self._plan.from_disk:
            return False
        return self._always_copies or self._plan.count > 1 or not _usable_in_place(experts)

    def placement_note(self) -> str | None:
        """Once all layers are added: for the user, if its weights did not land on its own NUMA node."""
        return self._placement.note() if self._placement else None

    def measure(self) -> Rates:
        """Before `serve`, and at the same time as the other shards."""
        if self._plan.from_disk:
            return Rates()
        with _running_on(self._plan.cpus[:1]):
            return Rates(self._kernel.read_bandwidth(_MEASURING_SECONDS), self._operations_per_second())

    def _operations_per_second(self) -> float:
        """With every token choosing the same experts."""
        (layer, experts), arrays = self._last, self._remote.arrays
        tokens, top_k = min(_MEASURED_TOKENS, len(arrays["x"])), arrays["ids"].shape[1]
        x = np.random.default_rng(0).standard_normal((tokens, arrays["x"].shape[1]), np.float32)
        call = x, np.tile(np.arange(top_k, dtype=np.int32), (tokens, 1)), np.ones((tokens, top_k), np.float32)
        seconds = min(timeit.repeat(lambda: self._kernel.run(layer, *call), number=1, repeat=2))
        return 6 * tokens * sum(math.prod(expert.gate.shape) for expert in experts[:top_k]) / seconds

    def slice_file(self) -> SliceFile | None:
        """None if the experts are read from the model's file."""
        if self._inherited:
            return self._inherited.file
        return self._memory.file() if self._memory else None

    def work(self) -> tuple[float, int]:
        """Since `serve`: seconds of computing, and experts read."""
        headers = [mailbox.header for mailbox in self._mailboxes]
        return sum(each.busy_nanoseconds for each in headers) / 1e9, sum(each.experts_read for each in headers)

    def serve(self, mailboxes: Sequence[Mailbox]) -> None:
        with self._remote_lock:
            self._remote.reset()
        self._mailboxes = [*mailboxes, self._remote]
        slots = [*map(native_slots, self._mailboxes)]
        self._server = _native.ExpertServer(self._kernel.native, slots, self._plan.shares_cores)

    def call(self, call: ExpertCall) -> ExpertAnswer:
        header, arrays, tokens = self._remote.header, self._remote.arrays, len(call.x)
        with self._remote_lock:
            header.check()
            busy, read = header.busy_nanoseconds, header.experts_read
            arrays["x"][:tokens], arrays["ids"][:tokens], arrays["weights"][:tokens] = (
                call.x,
                call.ids,
                call.weights,
            )
            header.post(call.layer, tokens)
            header.wait()
            out = arrays["out"][:tokens].copy()
            return ExpertAnswer(out, header.busy_nanoseconds - busy, header.experts_read - read)

    def close(self) -> None:
        if self._server:
            self._server.stop()
            self._remote.close()
            self._server, self._mailboxes = None, []

    def __del__(self) -> None:
        """The threads must end before the mailboxes and weights that they read are released."""
        self.close()


def pool_cpus(cpus: Sequence[int], binds: bool) -> Sequence[int]:
    """A thread pool leaves a thread unpinned whose CPU is negative."""
    return cpus if binds else [-1] * len(cpus)


def check_from_disk(experts: Sequence[Expert]) -> None:
    if not _usable_in_place(experts):
        raise PlanError(
            "--experts-from-disk cannot run FP8 safetensors, whose scales are joined to the weights in memory; "
            "use a GGUF of this model"
        )


def _usable_in_place(experts: Sequence[Expert]) -> bool:
    return all(weight.usable_in_place for weight in chain(*experts))


@contextlib.contextmanager
def _running_on(cpus: Sequence[int]) -> Iterator[None]:
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)
