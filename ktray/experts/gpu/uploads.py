"""Copies experts to the GPU on a stream of their own: in place where memory is pinned, else through buffers."""

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from cuda.bindings import driver

from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.sources import BOUNCE_BUFFERS, BOUNCE_BYTES, page_spans, plan_copies
from ktray.ops.nvrtc import CudaError, check

_PINNING = (
    driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP | driver.CU_MEMHOSTREGISTER_READ_ONLY
)


class Uploader:
    def __init__(self, bounces: bool) -> None:
        self.stream = torch.cuda.Stream()
        self.kernels_can_read = False  # what is pinned, at the host's addresses
        self._pinned: list[int] = []
        # Taken before the experts are pinned, which may use up all that the system allows.
        buffers = torch.empty(BOUNCE_BUFFERS * bounces, BOUNCE_BYTES, dtype=torch.uint8, pin_memory=True)
        self._bounce = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def pin(self, layers: Sequence[HostLayer]) -> CudaError | None:
        """As many of them as the driver allows. Returns its refusal, if there was one."""
        refusal = None
        while layers:
            try:
                for start, end in page_spans((layer.sources, layer.shape.targets(0, 1)) for layer in layers):
                    check(driver.cuMemHostRegister(start, end - start, _PINNING), "pinning the experts")
                    self._pinned.append(start)
                break
            except CudaError as error:
                refusal, layers = error, layers[: len(layers) // 2]
                self.unpin()
        for layer in layers:
            layer.pinned = True
        self.kernels_can_read = all(
            int(check(driver.cuMemHostGetDevicePointer(start, 0), "mapping the experts")) == start
            for start in self._pinned
        )
        return refusal

    def unpin(self) -> None:
        self.stream.synchronize()
        while self._pinned:
            check(driver.cuMemHostUnregister(self._pinned.pop()), "releasing the experts")

    def upload(self, layer: HostLayer, experts: np.ndarray, into: Slots, slots: np.ndarray) -> None:
        """Returns at once if the layer is pinned, and otherwise when all but the last few buffers have left."""
        for to, start, size in plan_copies(layer.sources[experts], into.targets, slots).tolist():
            if layer.pinned:
                self._copy(to, start, size)
                continue
            for offset in range(0, size, BOUNCE_BYTES):
                (buffer, sent), length = next(self._bounce), min(BOUNCE_BYTES, size - offset)
                sent.synchronize()
                ctypes.memmove(buffer.data_ptr(), start + offset, length)
                self._copy(to + offset, buffer.data_ptr(), length)
                sent.record(self.stream)

    def _copy(self, to: int, start: int, size: int) -> None:
        check(driver.cuMemcpyHtoDAsync(to, start, size, self.stream.cuda_stream), "uploading an expert")
