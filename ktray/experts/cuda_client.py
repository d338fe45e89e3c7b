"""A GPU stage's side of the expert exchange.

In a captured step, kernels write to the mailbox and wait on it, so no Python runs between layers. Other steps
are long, and a waiting kernel would hold a shared GPU, so there the host copies and waits.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from cuda.bindings import driver
from torch import Tensor

from ktray import _native
from ktray.exchange.mailbox import Mailbox
from ktray.experts.calls import call_layout, native_client, native_slots, shard_cost
from ktray.experts.client import Meanwhile
from ktray.experts.slices import SliceFile
from ktray.messages.rates import Rates
from ktray.messages.step import StepCost
from ktray.ops.nvrtc import CudaError, Kernel, check

_SEND = Kernel("mailbox.cu", "ktray::mailbox_send")
_RECEIVE = Kernel("mailbox.cu", "ktray::mailbox_receive")
_THREADS = 1024
_CYCLES_PER_SECOND = 2e9  # near enough for a deadline


class _Registered:
    """A mailbox that the GPU reads and writes in place."""

    def __init__(self, mailbox: Mailbox, address: int) -> None:
        self._mailbox = mailbox
        self._header = ctypes.c_void_p(address)
        self._x, self._ids, self._weights, self._out = (
            ctypes.c_void_p(address + array.ctypes.data - mailbox.address) for array in mailbox.arrays.values()
        )
        self._patience = ctypes.c_int64(int(mailbox.layout.patience * _CYCLES_PER_SECOND))

    def send(self, layer: int, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        slots = self._header, self._x, self._ids, self._weights
        _SEND(1, _THREADS, *slots, x, ids, weights, layer, *x.shape, ids.shape[1])

    def receive(self, residual: Tensor) -> None:
        tokens, hidden = residual.shape
        _RECEIVE(tokens, _THREADS, self._header, self._out, residual, hidden, self._patience)


class CudaExpertClient:
    def __init__(self, mailboxes: list[Mailbox], max_captured_tokens: int, register: bool) -> None:
        """Unless the mailboxes can be registered with CUDA, captured steps reach them through host callbacks."""
        self._mailboxes = mailboxes
        self._tensors = [{name: torch.from_numpy(a) for name, a in box.arrays.items()} for box in mailboxes]
        self._captured = False
        self._pinned: list[Mailbox] = []
        self._finished = torch.cuda.Event(blocking=True)  # leaves the core to others while the GPU works
        self._forwarder: _native.Forwarder | None = None
        self.notes: list[str] = []
        _RECEIVE.load()
        _SEND.load()
        self._targets = self._register() if register else []
        if mailboxes and max_captured_tokens and not self._targets:
            self._targets = [self._start_forwarding(max_captured_tokens)]

    def attach(self, slices: Sequence[SliceFile | None]) -> Rates:
        return Rates()

    def cost(self) -> StepCost:
        return shard_cost(self._mailboxes)

    @contextmanager
    def step(self, captured: bool, layers: range) -> Iterator[None]:
        self._captured = captured
        for mailbox in self._mailboxes:
            mailbox.header.set_polling(True)
        try:
            yield
            self._wait_for_gpu()
        finally:
            for mailbox in self._mailboxes:
                mailbox.header.set_polling(False)
        for mailbox in self._mailboxes:
            mailbox.header.check()

    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        if not self._captured:
            self._add_from_host(residual, layer, {"x": x, "ids": ids, "weights": weights}, meanwhile)
            return
        for target in self._targets:
            target.send(layer, x, ids, weights)
        forwarder = self._forwarder
        if meanwhile:
            if forwarder:
                _call_back(forwarder.send, forwarder)
            meanwhile()
        if forwarder:
            _call_back(forwarder.receive if meanwhile else forwarder.send_and_receive, forwarder)
        for target in self._targets:
            target.receive(residual)

    def close(self) -> None:
        """The GPU must be done with the mailboxes before they are released."""
        self._wait_for_gpu()
        self._unregister()

    def _add_from_host(self, residual: Tensor, layer: int, inputs: dict[str, Tensor], meanwhile: Meanwhile) -> None:
        tokens = len(residual)
        for slots in self._tensors:
            for name, values in inputs.items():
                slots[name][:tokens].copy_(values, non_blocking=True)
        torch.cuda.current_stream().synchronize()
        for mailbox in self._mailboxes:
            mailbox.header.post(layer, tokens)
        if meanwhile:
            meanwhile()
        for mailbox, slots in zip(self._mailboxes, self._tensors, strict=True):
            mailbox.header.wait()
            # The next call is posted only after the stream has drained, so this copy may still be under way.
            residual += slots["out"][:tokens].to(residual.device, non_blocking=True)

    def _wait_for_gpu(self) -> None:
        self._finished.record()
        self._finished.synchronize()

    def _register(self) -> list[_Registered]:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
        try:
            for mailbox in self._mailboxes:
                check(
                    driver.cuMemHostRegister(mailbox.address, mailbox.layout.size, flags),
                    "registering a mailbox",
                )
                self._pinned.append(mailbox)
            return [_Registered(mailbox, _device_address(mailbox)) for mailbox in self._mailboxes]
        except CudaError as error:
            self.notes.append(f"{error}; activations will be copied through a pinned buffer, which is a little slower")
            self._unregister()
            return []

    def _unregister(self) -> None:
        while self._pinned:
            check(driver.cuMemHostUnregister(self._pinned.pop().address), "releasing a mailbox")

    def _start_forwarding(self, tokens: int) -> _Registered:
        arrays = self._mailboxes[0].arrays
        layout = call_layout("the host callback", tokens, arrays["x"].shape[1], arrays["ids"].shape[1])
        mailbox = Mailbox(layout, torch.from_numpy(layout.blank()).pin_memory().numpy())
        self._forwarder = _native.Forwarder(native_slots(mailbox), native_client(self._mailboxes))
        return _Registered(mailbox, _device_address(mailbox))


def _device_address(mailbox: Mailbox) -> int:
    return int(check(driver.cuMemHostGetDevicePointer(mailbox.address, 0), "mapping a mailbox"))


def _call_back(function: int, forwarder: _native.Forwarder) -> None:
    stream = torch.cuda.current_stream().cuda_stream
    status = _driver_library().cuLaunchHostFunc(*map(ctypes.c_void_p, (stream, function, forwarder.address)))
    check((driver.CUresult(status),), "adding a host callback")


@functools.cache
def _driver_library() -> ctypes.CDLL:
    """`cuda.bindings` wraps a callback in one that takes the GIL and frees itself, which a replay cannot use."""
    return ctypes.CDLL("libcuda.so.1")
