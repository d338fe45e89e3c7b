"""A GPU stage's calls to its expert shards.

In a captured step, kernels write to the mailbox and wait on it, so no Python runs between layers. Other steps
are long, and a waiting kernel would hold a shared GPU, so there the host copies and waits.
"""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from cuda.bindings import driver
from torch import Tensor

from ktray import _native
from ktray.exchange.mailbox import Mailbox
from ktray.experts.calls import call_layout, native_client, native_slots
from ktray.experts.client import Meanwhile
from ktray.ops.nvrtc import CudaError, Kernel, check

SEND = Kernel("mailbox.cu", "ktray::mailbox_send", overlaps=True)
RECEIVE = Kernel("mailbox.cu", "ktray::mailbox_receive", overlaps=True)
ADD = Kernel("mailbox.cu", "ktray::mailbox_add")
_THREADS = 1024
_CYCLES_PER_SECOND = 2e9  # near enough for a deadline


class _Mapped:
    """The addresses at which the GPU reads and writes a mailbox in place."""

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox
        address = int(check(driver.cuMemHostGetDevicePointer(mailbox.address, 0), "mapping a mailbox"))
        self.header = ctypes.c_void_p(address)
        self.x, self.ids, self.weights, self.out = (
            ctypes.c_void_p(address + array.ctypes.data - mailbox.address) for array in mailbox.arrays.values()
        )
        self.patience = ctypes.c_int64(int(mailbox.layout.patience * _CYCLES_PER_SECOND))


class CudaMailboxes:
    def __init__(self, mailboxes: list[Mailbox], max_captured_tokens: int, register: bool, spin: bool) -> None:
        """Unless the mailboxes can be registered with CUDA, captured steps reach them through host callbacks.

        With `spin`, the thread keeps its core while it waits for the GPU, and so wakes sooner.
        """
        self.mailboxes = mailboxes
        self.refusal: str | None = None
        self._tensors = [{name: torch.from_numpy(a) for name, a in box.arrays.items()} for box in mailboxes]
        self._pinned: list[Mailbox] = []
        self._finished = torch.cuda.Event(blocking=not spin)
        self._copied = torch.cuda.Event()
        self._calls = torch.zeros(4, dtype=torch.int64, device="cuda")  # `Calls` in mailbox.cu
        self._times = torch.zeros(2, dtype=torch.int64).pin_memory()
        self.nanoseconds: np.ndarray = self._times.numpy()  # its first two fields
        self._forwarder: _native.Forwarder | None = None
        self._targets = self._register() if register else []
        if mailboxes and max_captured_tokens and not self._targets:
            self._targets = [self._start_forwarding(max_captured_tokens)]

    @contextmanager
    def polled(self, spinning: bool = True) -> Iterator[None]:
        """Surrounds calls. Once this ends, they and the GPU have finished without error.

        Unless they are `spinning`, the shards sleep between calls, and only the host can wake them.
        """
        for mailbox in self.mailboxes:
            mailbox.header.set_polling(spinning)
        try:
            yield
            self._wait_for_gpu()
        finally:
            for mailbox in self.mailboxes:
                mailbox.header.set_polling(False)
        for mailbox in self.mailboxes:
            mailbox.header.check()

    def call_from_gpu(
        self, residual: Tensor, layer: int, call: tuple[Tensor, ...], division: ctypes.Structure, meanwhile: Meanwhile
    ) -> None:
        """`call` is x, ids and weights. Adds the results of the experts that `division` leaves to the shards."""
        (tokens, hidden), top_k, forwarder = residual.shape, call[1].shape[1], self._forwarder
        for index, to in enumerate(self._targets):
            flags = int(index == 0), int(forwarder is not None)
            slots = to.header, to.x, to.ids, to.weights
            SEND(1, _THREADS, *slots, *call, division, self._calls, *flags, layer, tokens, hidden, top_k)
        if meanwhile:
            if forwarder:
                _call_back(forwarder.send, forwarder)
            meanwhile()
        if forwarder:
            _call_back(forwarder.receive if meanwhile else forwarder.send_and_receive, forwarder)
        for to in self._targets:
            times = self._times if to is self._targets[-1] else None
            RECEIVE(tokens, _THREADS, to.header, to.out, residual, self._calls, times, hidden, to.patience)

    def fetch(self, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile) -> np.ndarray:
        """Begins a call from the host, and returns the ids, which are valid until `post`."""
        tokens = len(x)
        self._tensors[0]["ids"][:tokens].copy_(ids, non_blocking=True)
        if self._pinned:
            self._copy_inputs(x, weights)
        self._copied.record()
        if meanwhile:
            meanwhile()
        self._copied.synchronize()
        return self.mailboxes[0].arrays["ids"][:tokens]

    def complete_inputs(self, x: Tensor, weights: Tensor) -> None:
        """Goes between `fetch` and `post`.

        A copy to memory that is not pinned is slow and blocks, so `fetch` leaves it until the shards have work.
        """
        if not self._pinned:
            self._copy_inputs(x, weights)
            self._wait_for_gpu()

    def post(self, layer: int, ids: np.ndarray) -> None:
        """The shards pass over an id of -1."""
        for mailbox in self.mailboxes:
            mailbox.arrays["ids"][: len(ids)] = ids
            mailbox.header.post(layer, len(ids))

    def collect(self, residual: Tensor) -> None:
        """The GPU may still be reading the answers, but it is done before the next `fetch` is."""
        tokens, hidden = residual.shape
        for index, mailbox in enumerate(self.mailboxes):
            mailbox.header.wait()
            if self._pinned:  # a copy would queue behind the experts' uploads
                ADD(tokens, _THREADS // 2, self._targets[index].out, residual, hidden)
            else:
                residual += self._tensors[index]["out"][:tokens].to(residual.device)

    def close(self) -> None:
        """The GPU must be done with the mailboxes before they are released."""
        self._wait_for_gpu()
        self._unregister()

    def _copy_inputs(self, x: Tensor, weights: Tensor) -> None:
        for slots in self._tensors:
            slots["x"][: len(x)].copy_(x, non_blocking=True)
            slots["weights"][: len(x)].copy_(weights, non_blocking=True)

    def _wait_for_gpu(self) -> None:
        self._finished.record()
        self._finished.synchronize()

    def _register(self) -> list[_Mapped]:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        try:
            for mailbox in self.mailboxes:
                check(driver.cuMemHostRegister(mailbox.address, mailbox.layout.size, flags), "registering a mailbox")
                self._pinned.append(mailbox)
            return [*map(_Mapped, self.mailboxes)]
        except CudaError as error:
            self.refusal = f"{error}; activations will be copied through a pinned buffer, which is a little slower"
            self._unregister()
            return []

    def _unregister(self) -> None:
        while self._pinned:
            check(driver.cuMemHostUnregister(self._pinned.pop().address), "releasing a mailbox")

    def _start_forwarding(self, tokens: int) -> _Mapped:
        arrays = self.mailboxes[0].arrays
        layout = call_layout("the host callback", tokens, arrays["x"].shape[1], arrays["ids"].shape[1])
        mailbox = Mailbox(layout, torch.from_numpy(layout.blank()).pin_memory().numpy())
        self._forwarder = _native.Forwarder(native_slots(mailbox), native_client(self.mailboxes))
        return _Mapped(mailbox)


def _call_back(function: int, forwarder: _native.Forwarder) -> None:
    stream = torch.cuda.current_stream().cuda_stream
    status = _driver_library().cuLaunchHostFunc(*map(ctypes.c_void_p, (stream, function, forwarder.address)))
    check((driver.CUresult(status),), "adding a host callback")


@functools.cache
def _driver_library() -> ctypes.CDLL:
    """`cuda.bindings` wraps a callback in one that takes the GIL and frees itself, which a replay cannot use."""
    return ctypes.CDLL("libcuda.so.1")
