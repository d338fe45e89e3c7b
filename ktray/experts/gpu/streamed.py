"""A layer's experts in a step that is launched kernel by kernel, such as a prompt's chunk. The host divides them.

The GPU serves what its cache holds and streams the experts with the most tokens, and the shards take the rest.
When most experts are in use, the next layer's are fetched during its attention, before it has chosen any.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.experts.cache_policy import Demand
from ktray.experts.calls import shard_cost
from ktray.experts.client import Meanwhile
from ktray.experts.gpu.banks import HostLayer
from ktray.experts.gpu.cache import ExpertCache
from ktray.experts.gpu.captured import Server
from ktray.experts.gpu.mailboxes import CudaMailboxes
from ktray.experts.gpu.ring import Ring
from ktray.experts.split import Split, Splitter, by_demand
from ktray.ops.cuda_experts import RoutedTokens
from ktray.ops.nvrtc import Kernel
from ktray.ops.routing import MAX_GPU_EXPERTS

RENUMBER = Kernel("streaming.cu", "ktray::renumber")
_THREADS = 256


class StreamedCalls:
    """Nothing is streamed until `set_splitter`."""

    def __init__(
        self, shards: CudaMailboxes, layers: Sequence[HostLayer], cache: ExpertCache, ring: Ring, demand: Demand
    ) -> None:
        self._shards, self._layers, self._cache, self._ring, self._demand = shards, layers, cache, ring, demand
        self._splitters: dict[int, Splitter] = {}
        self._span = range(0)
        # Of the latest step, [layers, experts]: how many tokens chose each, and its `Server`.
        self.tokens = np.zeros(cache.slot_of.shape, np.int32)
        self.servers = np.zeros(cache.slot_of.shape, np.uint8)

    def set_splitter(self, layers: Sequence[HostLayer], splitter: Splitter) -> None:
        self._splitters |= {layer.row: splitter for layer in layers}

    def begin_step(self, layers: range, tokens: int) -> None:
        self._span = layers
        self.tokens[:], self.servers[:] = 0, Server.NOBODY
        first = next((layer for layer in self._layers if layer.number in layers), None)
        if first and tokens and (splitter := self._splitters.get(first.row)):
            expected = (tokens * self._demand.rates[first.row]).astype(np.int64)
            if expected.any():
                cached = self._cache.slot_of[first.row] >= 0
                split = splitter.split(tokens, expected, cached, self._ring.ordered(first), first.shape.size, 0)
                self._fetch_ahead(first, split.guesses, split.upload_seconds)

    def add_to(
        self, residual: Tensor, layer: HostLayer, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        chosen = self._shards.fetch(x, ids, weights, meanwhile)
        slots, servers = self._cache.slot_of[layer.row], self.servers[layer.row]
        counts = self.tokens[layer.row] = np.bincount(chosen.ravel(), minlength=len(slots))
        cached, split = slots >= 0, None
        if splitter := self._splitters.get(layer.row):
            fetched, backlog = self._ring.ordered(layer), self._ring.backlog()
            split = splitter.split(len(x), counts, cached, fetched, layer.shape.size, backlog)
        for_shards = split.shards if split else np.flatnonzero((counts > 0) & ~cached)
        busy = shard_cost(self._shards.mailboxes).expert_seconds
        if len(for_shards):
            kept = np.full(len(slots), -1, np.int32)
            kept[for_shards] = for_shards
            self._shards.complete_inputs(x, weights)
            self._shards.post(layer.number, kept[chosen])

        servers[:] = np.where(cached, Server.CACHE, Server.LINK) * (counts > 0)
        servers[for_shards] = Server.SHARDS
        if split:
            self._order(layer, split)
        if split or cached.any():
            self._compute(residual, layer, x, ids, weights)
        if len(for_shards):
            self._shards.collect(residual)
        if splitter and split:
            splitter.observe(len(x), split, shard_cost(self._shards.mailboxes).expert_seconds - busy)

    def _order(self, layer: HostLayer, split: Split) -> None:
        self._ring.order(layer, split.uploads, split.upload_seconds)
        for following in self._layers[layer.row + 1 : layer.row + 2]:
            self._fetch_ahead(following, split.guesses, split.upload_seconds * following.shape.size / layer.shape.size)

    def _fetch_ahead(self, layer: HostLayer, count: int, seconds_each: float) -> None:
        if layer.number in self._span:
            likely = by_demand(self._demand.rates[layer.row], np.flatnonzero(self._cache.slot_of[layer.row] < 0))
            self._ring.order(layer, np.sort(likely[: min(count, self._ring.room(layer))]), seconds_each)

    def _compute(self, residual: Tensor, layer: HostLayer, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        cache, slots, counts = self._cache, self._cache.slot_of[layer.row], self.tokens[layer.row]
        table = (ctypes.c_int16 * MAX_GPU_EXPERTS)()
        numbers = np.ctypeslib.as_array(table)[: len(slots)]
        numbers[:] = slots
        self._ring.number(layer, numbers, cache.size)
        choices = torch.empty_like(ids)
        RENUMBER(-(-ids.numel() // _THREADS), _THREADS, choices, ids, table, ids.numel())
        routed = RoutedTokens(x, choices, weights)
        if cache.size:
            by_slot = np.zeros(cache.size, counts.dtype)
            by_slot[slots[slots >= 0]] = counts[slots >= 0]
            routed.add_to(residual, cache.banks[layer.row].bank, 0, by_slot)
        self._ring.add_to(residual, layer, routed, counts, cache.size)
