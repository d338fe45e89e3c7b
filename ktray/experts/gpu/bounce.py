"""Uploads from memory that is not pinned. One thread's `memcpy` is a tenth as fast as PCIe, so many work at once.

Each thread copies a piece into a pinned buffer of its own, sends it, and takes the next piece. No thread waits for
another, which matters because they share their cores with the expert shards.
"""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from cuda.bindings import driver

from ktray.experts.sources import BOUNCE_BUFFERS, BOUNCE_BYTES
from ktray.ops.nvrtc import check, enter_context

Copy = Sequence[int]  # the address on the GPU, the address on the host, and the size


class BouncedUpload:
    """An `Upload` that is done when its threads are."""

    def __init__(self, tasks: list[Future[None]]) -> None:
        self._tasks = tasks

    def query(self) -> bool:
        if done := all(task.done() for task in self._tasks):
            self.synchronize()  # raises if a copy failed
        return done

    def synchronize(self) -> None:
        for task in self._tasks:
            task.result()

    wait = synchronize


class BounceCopier:
    """Its threads start when they are first needed."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0)
        self._thread_count = min(BOUNCE_BUFFERS, max(1, 3 * len(self._cpus) // 4))
        self._buffers = torch.empty(BOUNCE_BUFFERS, BOUNCE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._unclaimed = [(buffer.data_ptr(), torch.cuda.Stream()) for buffer in self._buffers[: self._thread_count]]
        self._own = threading.local()
        self._threads = ThreadPoolExecutor(self._thread_count, "ktray-upload", self._begin_thread)

    def start(self, copies: Sequence[Copy], after: torch.cuda.Event | None) -> BouncedUpload:
        pieces = [
            (to + offset, start + offset, min(BOUNCE_BYTES, size - offset))
            for to, start, size in copies
            for offset in range(0, size, BOUNCE_BYTES)
        ]
        shared, threads = iter(pieces), min(self._thread_count, len(pieces))
        return BouncedUpload([self._threads.submit(self._send, shared, after) for _ in range(threads)])

    def close(self) -> None:
        self._threads.shutdown()

    def _begin_thread(self) -> None:
        os.sched_setaffinity(0, self._cpus)  # it inherits that of the stage's thread, which has a single core by now
        enter_context()
        self._own.buffer, self._own.stream = self._unclaimed.pop()

    def _send(self, pieces: Iterator[Copy], after: torch.cuda.Event | None) -> None:
        buffer, stream = self._own.buffer, self._own.stream
        if after:
            after.wait(stream)
        for to, start, size in pieces:
            ctypes.memmove(buffer, start, size)  # releases the GIL, as the driver's calls do
            check(driver.cuMemcpyHtoDAsync(to, buffer, size, stream.cuda_stream), "uploading an expert")
            check(driver.cuStreamSynchronize(stream.cuda_stream), "uploading an expert")
