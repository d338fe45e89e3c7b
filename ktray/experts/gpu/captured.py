"""A layer's experts in a captured step. Kernels divide them by tables, in kernels/gpu/division.cuh.

The GPU serves what its cache holds, and pulls a share of the rest from pinned memory while the shards compute.
"""

import ctypes
import enum
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.experts.client import Meanwhile
from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.gpu.cache import ExpertCache
from ktray.experts.gpu.mailboxes import CudaMailboxes
from ktray.experts.split import count_pulls
from ktray.ops.cuda_experts import RoutedTokens
from ktray.ops.nvrtc import Kernel

PULL = Kernel("streaming.cu", "ktray::pull_experts")
_PULL_BLOCKS, _PULL_THREADS = 32, 256
_PULL_ALIGNMENT = 8


class Server(enum.IntEnum):
    NOBODY = 0
    SHARDS = 1
    LINK = 2
    CACHE = 3


class _Division(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("slots", "pulls", "choices", "pulled", "uses")),
        *((name, ctypes.c_int32) for name in ("experts", "cache_size")),
    )


class CapturedCalls:
    """Nothing is pulled until `set_pulls`, and what is pulled lands in `memory`."""

    def __init__(self, shards: CudaMailboxes, layers: Sequence[HostLayer], cache: ExpertCache, memory: Tensor) -> None:
        self._shards, self._cache, device = shards, cache, memory.device
        self._experts = experts = cache.table.shape[1]
        self._slots = {layer.shape: Slots(memory, layer.shape, experts) for layer in layers if len(memory)}
        self._targets = {shape: torch.from_numpy(slots.targets).to(device) for shape, slots in self._slots.items()}
        self._sources = [
            torch.zeros(experts, 3 * len(layer.shape.pieces), dtype=torch.int64, device=device) for layer in layers
        ]
        self._pulls = torch.zeros(len(layers), experts + 1, dtype=torch.int16, device=device)
        self._pulled = torch.zeros(1 + experts, dtype=torch.int32, device=device)
        self._uses = torch.zeros(len(layers), experts, 2, dtype=torch.uint8).pin_memory()
        # Of the latest step, [layers, experts]: how many tokens chose each, and its `Server`.
        self.tokens, self.servers = np.moveaxis(self._uses.numpy(), 2, 0)

    def can_pull(self, layer: HostLayer) -> bool:
        return layer.pinned and layer.shape in self._slots and not (layer.sources % _PULL_ALIGNMENT).any()

    def set_pulls(self, layers: Sequence[HostLayer], shares: np.ndarray | float) -> None:
        """The link's share, which is below 1, for each number of misses or for all."""
        pulls = count_pulls(shares, self._experts)
        for layer in layers:
            self._sources[layer.row].copy_(torch.from_numpy(layer.sources))
            self._pulls[layer.row].copy_(torch.from_numpy(np.minimum(pulls, self._slots[layer.shape].count)))

    def add_to(
        self, residual: Tensor, layer: HostLayer, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        cache, choices, slots = self._cache, torch.empty_like(ids), self._slots.get(layer.shape)
        tables = cache.table[layer.row], self._pulls[layer.row], choices, self._pulled, self._uses[layer.row]
        division = _Division(*(table.data_ptr() for table in tables), self._experts, cache.size)

        def compute() -> None:
            if meanwhile:
                meanwhile()
            routed = RoutedTokens(x, choices, weights)
            if cache.size:
                routed.add_to(residual, cache.banks[layer.row].bank)
            if slots:
                sources, targets = self._sources[layer.row], self._targets[layer.shape]
                PULL(_PULL_BLOCKS, _PULL_THREADS, self._pulled, sources, targets, len(targets))
                routed.add_to(residual, slots.bank, cache.size)

        work = compute if cache.size or slots else meanwhile
        self._shards.call_from_gpu(residual, layer.number, (x, ids, weights), division, work)
