"""Passes experts through a ring of GPU buffers, one being filled while another is computed with."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.gpu.uploads import Upload, Uploader
from ktray.experts.sources import STREAM_BUFFERS
from ktray.ops.cuda_experts import RoutedTokens

_NO_EXPERTS = np.empty(0, np.int64)


class _Buffer:
    def __init__(self, memory: Tensor, layers: Sequence[HostLayer], experts: int) -> None:
        self.slots = {shape: Slots(memory, shape, experts) for shape in {layer.shape for layer in layers}}
        self.read = torch.cuda.Event()


@dataclass
class _Group:
    """Experts that share a buffer."""

    layer: HostLayer
    experts: np.ndarray
    seconds: float  # that their upload should take


class Ring:
    """Groups leave in the order in which they were ordered. It is empty between steps."""

    def __init__(self, memory: Tensor, layers: Sequence[HostLayer], experts: int, uploader: Uploader) -> None:
        self._uploader = uploader
        self._free = deque(_Buffer(part, layers, experts) for part in memory.chunk(STREAM_BUFFERS))
        self._room = {shape: slots.count for shape, slots in self._free[0].slots.items()}
        self._waiting: deque[_Group] = deque()
        self._sent: deque[tuple[_Group, _Buffer, Upload]] = deque()
        self._link_free_at = 0.0

    def room(self, layer: HostLayer) -> int:
        """For its experts, in all buffers."""
        return STREAM_BUFFERS * self._room[layer.shape]

    def order(self, layer: HostLayer, experts: np.ndarray, seconds_each: float) -> None:
        """Starts uploading as many as there is room for. The rest follow as `add_to` frees buffers."""
        room = self._room[layer.shape]
        for first in range(0, len(experts), room):
            group = experts[first : first + room]
            self._waiting.append(_Group(layer, group, seconds_each * len(group)))
        self._send()

    def ordered(self, layer: HostLayer) -> np.ndarray:
        return np.concatenate([_NO_EXPERTS, *(group.experts for group in self._groups(layer))])

    def backlog(self) -> float:
        """About how many seconds the uploads under way still need. Only the clock tells how far the first has got."""
        first, *others = [group.seconds for group, _, upload in self._sent if not upload.query()] or [0]
        now = time.perf_counter()
        self._link_free_at = now + sum(others) + min(max(0, self._link_free_at - now - sum(others)), first)
        return self._link_free_at - now

    def number(self, layer: HostLayer, numbers: np.ndarray, first: int) -> None:
        """Writes the choice that stands for each ordered expert, counting from `first`."""
        for group, start in zip(self._groups(layer), itertools.count(first, self._room[layer.shape])):
            numbers[group.experts] = start + np.arange(len(group.experts))

    def add_to(self, residual: Tensor, layer: HostLayer, routed: RoutedTokens, counts: np.ndarray, first: int) -> None:
        """Computes with all of the layer's ordered experts, whose choices are as `number` gave them."""
        room = self._room[layer.shape]
        while self._sent and self._sent[0][0].layer is layer:
            group, buffer, upload = self._sent.popleft()
            by_slot = np.zeros(room, counts.dtype)
            by_slot[: len(group.experts)] = counts[group.experts]
            upload.wait()
            routed.add_to(residual, buffer.slots[layer.shape].bank, first, by_slot)
            buffer.read.record()
            self._free.append(buffer)
            self._send()
            first += room

    def clear(self) -> None:
        """Drops what a step that ended early had ordered."""
        self._waiting.clear()
        while self._sent:
            _, buffer, upload = self._sent.popleft()
            upload.synchronize()
            self._free.append(buffer)

    def _groups(self, layer: HostLayer) -> Iterator[_Group]:
        return (group for group in (*(group for group, *_ in self._sent), *self._waiting) if group.layer is layer)

    def _send(self) -> None:
        while self._waiting and self._free:
            group, buffer = self._waiting.popleft(), self._free.popleft()
            self._link_free_at = max(self._link_free_at, time.perf_counter()) + group.seconds
            into, slots = buffer.slots[group.layer.shape], np.arange(len(group.experts))
            upload = self._uploader.upload(group.layer, group.experts, into, slots, buffer.read, on_all_cores=True)
            self._sent.append((group, buffer, upload))
