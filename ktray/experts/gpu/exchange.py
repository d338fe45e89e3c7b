"""A GPU stage's `ExpertExchange`: each chosen expert is served by the cache, over the GPU's link or by the shards.

The three work at once. A captured step divides the experts in a kernel, and any other on the host.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ktray.experts.cache_policy import Demand
from ktray.experts.calls import shard_cost
from ktray.experts.client import Meanwhile
from ktray.experts.gpu import calibration, captured, mailboxes, streamed
from ktray.experts.gpu.banks import HostLayer
from ktray.experts.gpu.cache import ExpertCache
from ktray.experts.gpu.captured import CapturedCalls, Server
from ktray.experts.gpu.mailboxes import CudaMailboxes
from ktray.experts.gpu.ring import Ring
from ktray.experts.gpu.streamed import StreamedCalls
from ktray.experts.gpu.uploads import Uploader
from ktray.experts.slices import Expert, SliceFile
from ktray.experts.sources import GpuShare, SlotShape, Sources
from ktray.experts.split import Splitter
from ktray.messages.rates import Rates, slowest
from ktray.messages.step import StepCost
from ktray.ops import cuda_experts
from ktray.ops.base import Ops
from ktray.ops.nvrtc import load_all
from ktray.weights.pages import read_in

KERNELS = (mailboxes.SEND, mailboxes.RECEIVE, mailboxes.ADD, captured.PULL, streamed.RENUMBER)
_FEW_TOKENS = 64  # more use nearly all experts, so it hardly matters which are cached


class GpuExchange:
    def __init__(
        self,
        ops: Ops,
        shards: CudaMailboxes,
        experts: Mapping[int, Sequence[Expert]],
        share: GpuShare,
        rates: Rates,
        shard_cpus: Sequence[int],
    ) -> None:
        """`experts` has the stage's layers that are in host memory, which are not read before `attach`."""
        self.notes = [shards.refusal] if shards.refusal else []
        self._ops, self._shards, self._experts, self._share, self._rates = ops, shards, experts, share, rates
        self.layers = {
            number: HostLayer(number, row, SlotShape.of(layer[0], share.pieces))
            for row, (number, layer) in enumerate(experts.items())
        }
        layers, count = [*self.layers.values()], share.routing.experts
        types = {matrix.type for layer in layers for matrix in layer.shape.matrices}
        load_all([*KERNELS, *(cuda_experts.kernels_for(types) if share.computes else ())])

        self._uploader = Uploader(shard_cpus, bounces=share.computes)
        self._demand = Demand(len(layers), count, share.routing.top_k)
        self.cache = ExpertCache(layers, count, share.cached_experts, ops.device)
        # Steps of the two kinds never overlap, so they use the same memory.
        self._memory = torch.empty(share.stream_bytes, dtype=torch.uint8, device=ops.device)
        self.captured = CapturedCalls(shards, layers, self.cache, self._memory)
        self._ring = Ring(self._memory, layers, count, self._uploader)
        self.streamed = StreamedCalls(shards, layers, self.cache, self._ring, self._demand)
        self._calls: CapturedCalls | StreamedCalls = self.streamed
        self._unseen: np.ndarray | None = None  # the latest step's tokens for each expert
        self._decode_seconds = 0.0
        self._copies_on_shards_cores = False
        self._cost = StepCost()

    def attach(self, slices: Sequence[SliceFile | None]) -> Rates:
        if not self._share.computes:
            return self._rates
        try:
            self._sources = Sources(slices)
        except OSError as error:
            self.notes.append(f"the shards' memory is out of reach ({error}), so no expert is streamed or cached")
            return self._rates
        layers = [*self.layers.values()]
        for layer in layers:
            layer.sources = self._sources.addresses(layer.number, self._experts[layer.number], layer.shape)
            layer.in_file = not self._sources.has_copies(layer.number)
        if refusal := self._uploader.pin(layers[: self._share.pinned_layers]):
            slow = sum(not layer.pinned for layer in layers)
            self.notes.append(f"{refusal}; the experts of {slow} layers will be copied through buffers, more slowly")
        measured = [self._rates, *(self._calibrate(layers) if self._share.stream_bytes else ())]
        for layer in layers:
            if layer.in_file and not layer.pinned:  # it may be on disk, which page faults read slowly
                read_in(chain(*self._experts[layer.number][: self.cache.size]))
        self.cache.fill(self._uploader)
        return slowest(measured)

    @contextmanager
    def step(self, captured: bool, layers: range, tokens: int = 0) -> Iterator[None]:
        start, before = time.perf_counter(), self._round_seconds()
        self._calls = self.captured if captured else self.streamed
        decodes = captured or (not self._share.captured_tokens and tokens <= _FEW_TOKENS)
        self._ring.clear()
        self.cache.begin_step()
        if not captured:
            self.streamed.begin_step(layers, tokens)
        with self._shards.polled(captured or not self._copies_on_shards_cores):
            yield
            if self._unseen is not None:
                self._demand.observe(self._unseen)
            if decodes:
                self.cache.refill(self._demand, self._decode_seconds)
        self._unseen = self._calls.tokens.copy()
        if decodes:
            self._decode_seconds = time.perf_counter() - start
        served = np.bincount(self._calls.servers.ravel(), minlength=len(Server)).tolist()
        # While the GPU has work of its own, a round says nothing of the exchange, but the kernels' time does.
        exchange = max(0, min(after - earlier for after, earlier in zip(self._round_seconds(), before, strict=True)))
        self._cost += StepCost(0, 0, 0, exchange, served[Server.LINK], served[Server.CACHE])

    def add_to(
        self, residual: Tensor, layer: int, x: Tensor, ids: Tensor, weights: Tensor, meanwhile: Meanwhile
    ) -> None:
        self._calls.add_to(residual, self.layers[layer], x, ids, weights, meanwhile)

    def cost(self) -> StepCost:
        return self._cost + shard_cost(self._shards.mailboxes)

    def close(self) -> None:
        self._shards.close()
        self._uploader.close()

    def _calibrate(self, layers: list[HostLayer]) -> Iterator[Rates]:
        """Before the cache is filled, so that every expert is a miss."""
        for pinned in {layer.pinned for layer in layers}:
            alike = [layer for layer in layers if layer.pinned == pinned]
            split, rates = calibration.measure_split(self._shards, self._uploader, self._memory, alike)
            self._copies_on_shards_cores |= not pinned
            answers = sum(mailbox.arrays["out"][0].nbytes for mailbox in self._shards.mailboxes)
            self.streamed.set_splitter(alike, Splitter(split, answers))
            yield rates
        pullable = [layer for layer in layers if self._uploader.kernels_can_read and self.captured.can_pull(layer)]
        if pullable and self._share.captured_tokens:
            self.captured.set_pulls(
                pullable, calibration.measure_pulls(self._ops, self._shards, self.captured, pullable, self._share)
            )

    def _round_seconds(self) -> tuple[float, float]:
        """So far: in rounds of calls but not in the shards' kernels, and in the GPU's kernels for those calls."""
        in_rounds, in_kernels = self._shards.nanoseconds.tolist()
        return in_rounds / 1e9 - shard_cost(self._shards.mailboxes).expert_seconds, in_kernels / 1e9
