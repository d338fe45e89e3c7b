"""Copies experts to the GPU beside its other work: in place where memory is pinned, and through buffers elsewhere."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from cuda.bindings import driver

from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.gpu.bounce import BounceCopier
from ktray.experts.sources import page_spans, plan_copies
from ktray.ops.nvrtc import CudaError, check

_PINNING = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP


class Upload(Protocol):
    """Copies that are under way. These are the methods of a CUDA event."""

    def query(self) -> bool:
        """Whether they are done."""

    def wait(self) -> None:
        """Kernels that are launched after this see what was copied."""

    def synchronize(self) -> None:
        """Returns when they are done."""


class Uploader:
    def __init__(self, shard_cpus: Sequence[int], bounces: bool) -> None:
        self.kernels_can_read = False  # what is pinned, at the host's addresses
        self._stream = torch.cuda.Stream()
        self._pinned: list[int] = []
        # Its buffers are taken before the experts are pinned, which may use up all that the system allows.
        self._bounce = BounceCopier(shard_cpus) if bounces else None

    def pin(self, layers: Sequence[HostLayer]) -> CudaError | None:
        """As many of them as the driver allows. Returns its refusal, if there was one."""
        refusal = None
        while layers:
            try:
                for start, end, flags in _registrations(layers):
                    check(driver.cuMemHostRegister(start, end - start, flags), "pinning the experts")
                    self._pinned.append(start)
                break
            except CudaError as error:
                refusal, layers = error, layers[: len(layers) // 2]
                self._unpin()
        for layer in layers:
            layer.pinned = True
        self.kernels_can_read = all(
            int(check(driver.cuMemHostGetDevicePointer(start, 0), "mapping the experts")) == start
            for start in self._pinned
        )
        return refusal

    def upload(
        self,
        layer: HostLayer,
        experts: np.ndarray,
        into: Slots,
        slots: np.ndarray,
        after: torch.cuda.Event | None = None,
        on_all_cores: bool = False,
    ) -> Upload:
        """Returns at once. Nothing is written to the slots until `after` has happened.

        `on_all_cores` lets a layer that is not pinned be copied on the shards' cores, which should then be idle.
        """
        copies = plan_copies(layer.sources[experts], into.targets, slots).tolist()
        if not layer.pinned:
            assert self._bounce
            return self._bounce.start(copies, after, on_all_cores)
        if after:
            after.wait(self._stream)
        for to, start, size in copies:
            check(driver.cuMemcpyHtoDAsync(to, start, size, self._stream.cuda_stream), "uploading an expert")
        return self._stream.record_event()

    def close(self) -> None:
        if self._bounce:
            self._bounce.close()
        self._unpin()

    def _unpin(self) -> None:
        self._stream.synchronize()
        while self._pinned:
            check(driver.cuMemHostUnregister(self._pinned.pop()), "releasing the experts")


def _registrations(layers: Sequence[HostLayer]) -> Iterator[tuple[int, int, int]]:
    """The start, end and flags of each. Only the model's file needs the read-only flag, which some drivers refuse."""
    for in_file in {layer.in_file for layer in layers}:
        alike = ((layer.sources, layer.shape.targets(0, 1)) for layer in layers if layer.in_file == in_file)
        for start, end in page_spans(alike):
            yield start, end, _PINNING | driver.CU_MEMHOSTREGISTER_READ_ONLY * in_file
