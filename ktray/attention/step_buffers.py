"""The description of a step, at addresses that never change and so suit every CUDA graph."""

import numpy as np
import torch

from ktray.attention.spec import AttentionLimits, AttentionSpec
from ktray.attention.workspace import index_counts
from ktray.messages.step import Batch


class StepBuffers:
    """A pinned buffer and its twin on the GPU. Both hold the kernels' plan, then the step's indices."""

    def __init__(self, spec: AttentionSpec, limits: AttentionLimits, device: torch.device) -> None:
        counts = index_counts(spec, limits)
        self._pinned = torch.zeros(sum(counts.values()), dtype=torch.int32, pin_memory=device.type == "cuda")
        self._twin = torch.zeros(len(self._pinned), dtype=torch.int32, device=device)
        self.host = dict(zip(counts, self._pinned.split([*counts.values()]), strict=True))
        self.gpu = dict(zip(counts, self._twin.split([*counts.values()]), strict=True))
        self._arrays = {name: part.numpy() for name, part in self.host.items()}
        self._pages_start = len(self._pinned) - counts["pages"]
        self._flashinfer_words = counts["flashinfer_plan"]
        self._uploaded = torch.cuda.Event()

    def write(self, batch: Batch) -> None:
        """Waits until the previous upload has left the pinned buffer."""
        self._uploaded.synchronize()
        self._put("query_offsets", batch.query_offsets)
        self._put("page_offsets", batch.page_offsets)
        self._put("lengths", batch.lengths)
        self._put("positions", batch.positions)
        self._put("slots", batch.slots)
        self._put("pages", batch.pages)

    def upload(self, batch: Batch, with_flashinfer_plan: bool) -> None:
        used = slice(0 if with_flashinfer_plan else self._flashinfer_words, self._pages_start + len(batch.pages))
        self._twin[used].copy_(self._pinned[used], non_blocking=True)
        self._uploaded.record()

    def _put(self, name: str, values: np.ndarray) -> None:
        room = self._arrays[name]
        if len(values) > len(room):
            raise ValueError(f"the step has {len(values)} {name}, but its limits allow {len(room)}")
        room[: len(values)] = values
