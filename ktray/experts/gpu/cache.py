"""Experts kept on the GPU for as long as routing favours them.

Kernels find them through a table, so a captured step follows every change. A swap takes three steps, and none
waits for it: the first runs while it is chosen, the second without the slot while that is filled, and the third
with the newcomer.
"""

import time
from collections.abc import Sequence

import numpy as np
import torch

from ktray.experts.cache_policy import Demand, Swaps, choose_swaps
from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.gpu.uploads import Upload, Uploader

_REFILL_SHARE = 0.25  # of a step's time, in which the shards have less of the memory's bandwidth


class ExpertCache:
    """Holds nothing until `fill`."""

    def __init__(self, layers: Sequence[HostLayer], experts: int, slots: int, device: torch.device) -> None:
        self._layers, self.size = layers, slots
        # One allocation, since the allocator rounds each up.
        sizes = [slots * layer.shape.size for layer in layers]
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
        self.banks = [Slots(part, layer.shape, slots) for part, layer in zip(memory, layers, strict=True) if slots]
        self._staged = torch.full((len(layers), experts), -1, dtype=torch.int16).pin_memory()
        self.table = self._staged.to(device)  # each expert's slot, or -1
        self.slot_of: np.ndarray = self._staged.numpy()  # the same on the host
        self._holders = np.tile(np.arange(slots), (len(layers), 1))  # counting those that are on their way
        self._uploader: Uploader | None = None
        self._seconds_each = 0.0  # to upload an expert
        self._chosen: Swaps | None = None
        self._arriving: Swaps | None = None
        self._uploads: list[Upload] = []  # of those that are arriving
        self._changed = False

    def fill(self, uploader: Uploader) -> None:
        """With any experts, which already spares the shards that share of the work."""
        if not self.size:
            return
        start = time.perf_counter()
        layers = zip(self._layers, self.banks, self._holders, strict=True)
        for upload in [uploader.upload(layer, holders, bank, holders) for layer, bank, holders in layers]:
            upload.synchronize()
        self._seconds_each = (time.perf_counter() - start) / self._holders.size
        self.slot_of[:, : self.size] = self._holders
        self._uploader, self._changed = uploader, True

    def begin_step(self) -> None:
        """No earlier step may still be running."""
        if (swaps := self._arriving) and all(upload.query() for upload in self._uploads):
            self.slot_of[swaps.layers, swaps.experts] = swaps.slots
            self._arriving, self._changed = None, True
        if self._changed:
            self.table.copy_(self._staged, non_blocking=True)
            self._changed = False

    def refill(self, demand: Demand, step_seconds: float) -> None:
        """Once a step is launched, since its own small copies would queue behind these."""
        if not self._uploader or self._arriving:
            return
        if swaps := self._chosen:
            self._uploads = []
            for row in np.unique(swaps.layers).tolist():
                own = swaps.layers == row
                experts, slots = swaps.experts[own], swaps.slots[own]
                self._uploads.append(self._uploader.upload(self._layers[row], experts, self.banks[row], slots))
            self._chosen, self._arriving = None, swaps
            return
        most = max(1, int(_REFILL_SHARE * step_seconds / self._seconds_each))
        swaps = Swaps(*(array[:most] for array in choose_swaps(demand, self._holders)))
        if len(swaps.layers):
            # The running step may read either version of the table: the slots keep their contents until it is over.
            self.slot_of[swaps.layers, self._holders[swaps.layers, swaps.slots]] = -1
            self._holders[swaps.layers, swaps.slots] = swaps.experts
            self._chosen, self._changed = swaps, True
