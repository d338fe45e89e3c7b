"""Uploads from memory that is not pinned, through pinned buffers: one is filled while another is sent.

One thread's `memcpy` is a tenth as fast as PCIe, so a prompt's experts are copied on all of the shards' cores.
"""

import itertools
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import torch
from cuda.bindings import driver

from ktray import _native
from ktray.experts.sources import BOUNCE_BUFFERS, BOUNCE_BYTES, Copy, fill_buffers
from ktray.ops.nvrtc import check, enter_context

_MOST_THREADS = 16  # more only compete for memory bandwidth


class BouncedUpload:
    """An `Upload` whose event is recorded by another thread, once that has sent the last buffer."""

    def __init__(self, sent: Future[torch.cuda.Event]) -> None:
        self._sent = sent

    def query(self) -> bool:
        return self._sent.done() and self._sent.result().query()

    def wait(self) -> None:
        self._sent.result().wait()

    def synchronize(self) -> None:
        self._sent.result().synchronize()


class BounceCopier:
    """Sends from a thread of its own, so that the stage's thread goes on launching kernels."""

    def __init__(self, shard_cpus: Sequence[int]) -> None:
        self._shard_cpus, self._stream = shard_cpus, torch.cuda.Stream()
        buffers = torch.empty(BOUNCE_BUFFERS, BOUNCE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._buffers = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])
        self._one_thread = _native.Pool([-1], True)
        self._sender = ThreadPoolExecutor(1, "ktray-upload", _begin_thread, (os.sched_getaffinity(0),))

    def start(self, copies: Sequence[Copy], after: torch.cuda.Event | None, on_all_cores: bool) -> BouncedUpload:
        return BouncedUpload(self._sender.submit(self._send, copies, after, on_all_cores))

    def close(self) -> None:
        self._sender.shutdown()
        self._stream.synchronize()

    @cached_property
    def _all_threads(self) -> _native.Pool:
        step = -(-len(self._shard_cpus) // _MOST_THREADS)
        return _native.Pool(self._shard_cpus[::step], False)

    def _send(self, copies: Sequence[Copy], after: torch.cuda.Event | None, on_all_cores: bool) -> torch.cuda.Event:
        pool, stream = self._all_threads if on_all_cores else self._one_thread, self._stream
        if after:
            after.wait(stream)
        for batch in fill_buffers(copies, BOUNCE_BYTES):
            buffer, sent = next(self._buffers)
            sent.synchronize()
            _native.gather_bytes(pool, address := buffer.data_ptr(), [(start, size) for _, start, size in batch])
            for to, _, size in batch:
                check(driver.cuMemcpyHtoDAsync(to, address, size, stream.cuda_stream), "uploading an expert")
                address += size
            sent.record(stream)
        pool.rest()
        return stream.record_event()


def _begin_thread(cpus: set[int]) -> None:
    os.sched_setaffinity(0, cpus)  # it may have inherited the single core of the stage's thread
    enter_context()
