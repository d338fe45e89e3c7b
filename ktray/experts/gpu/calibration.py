"""Measures, at start-up and on the model's own experts, how the shards and the GPU's link do side by side.

Both read the same memory, so neither's rate alone says how to divide the work. Experts that are not pinned are copied
on the shards' own cores, so there the two sides take turns, and each is measured alone.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.experts.calls import shard_cost
from ktray.experts.gpu.banks import HostLayer, Slots
from ktray.experts.gpu.captured import CapturedCalls
from ktray.experts.gpu.mailboxes import CudaMailboxes
from ktray.experts.gpu.uploads import Uploader
from ktray.experts.pull_search import best_share
from ktray.experts.sources import GpuShare
from ktray.experts.split import SplitRates
from ktray.messages.rates import Rates
from ktray.ops.base import Ops

_TOKENS = (1, 4, 16, 64, 256)  # for each expert
_CALL_BYTES, _MOST_CHOICES = 300 << 20, 4096
_MOST_UPLOADS = 8  # of a bank, beside one call
_RUN = 4  # neighbours that share a copy, as is usual in a step

_BATCHES = (1, 8)
_CALLS = 5


def measure_split(
    shards: CudaMailboxes, uploader: Uploader, memory: Tensor, layers: Sequence[HostLayer]
) -> tuple[SplitRates, Rates]:
    """Overwrites `memory`. Successive calls go to different layers, so that the processor's cache holds none."""
    turns, experts = itertools.cycle(layers), len(layers[0].sources)
    max_tokens, top_k = shards.mailboxes[0].arrays["ids"].shape
    rng = np.random.default_rng(0)

    def upload(size: float) -> float:
        """Seconds for a byte."""
        start, sent, uploads = time.perf_counter(), 0, []
        for layer in itertools.islice(turns, _MOST_UPLOADS):
            slots = Slots(memory, layer.shape, min(experts, 1 + int(size - sent) // layer.shape.size))
            order = np.argsort(rng.permutation(experts)[np.arange(experts) // _RUN], kind="stable")
            uploads.append(
                uploader.upload(layer, order[: slots.count], slots, np.arange(slots.count), on_all_cores=True)
            )
            if (sent := sent + slots.count * layer.shape.size) >= size:
                break
        for each in uploads:
            each.synchronize()
        return (time.perf_counter() - start) / sent

    def call(tokens: int, meanwhile: Callable[[int], float]) -> tuple[float, float]:
        """Seconds for a byte, and what `meanwhile` returns for the number of bytes."""
        layer = next(turns)
        most = min(_MOST_CHOICES, max_tokens * top_k) // tokens
        count = max(1, min(experts, most, max(top_k, _CALL_BYTES // layer.shape.size)))
        ids = np.full(-(-count * tokens // top_k) * top_k, -1, np.int32)
        ids[: count * tokens] = np.tile(rng.permutation(experts)[:count], tokens)
        busy = shard_cost(shards.mailboxes).expert_seconds
        shards.post(layer.number, ids.reshape(-1, top_k))
        result = meanwhile(count * layer.shape.size)
        for mailbox in shards.mailboxes:
            mailbox.header.wait()
        return (shard_cost(shards.mailboxes).expert_seconds - busy) / (count * layer.shape.size), result

    def side_by_side(tokens: int) -> tuple[float, float]:
        own, _ = call(tokens, float)
        both = [call(tokens, lambda size: upload(size * own / alone)) for _ in range(3)]
        return statistics.median(pair[0] for pair in both), statistics.median(pair[1] for pair in both)

    for mailbox in shards.mailboxes:
        rows = mailbox.arrays["x"][: _MOST_CHOICES // top_k + 1]
        rows[:], mailbox.arrays["weights"][:] = rng.standard_normal(rows.shape[1], np.float32), 1
    with shards.polled(spinning=layers[0].pinned):
        alone = min(upload(_CALL_BYTES) for _ in range(3))
        counts = tuple(tokens for tokens in _TOKENS if tokens <= max_tokens)
        if not layers[0].pinned:
            computing = tuple(statistics.median(call(tokens, float)[0] for _ in range(3)) for tokens in counts)
            rates = Rates(upload=1 / alone, host_read_with_upload=1 / min(alone, computing[0]))
            return SplitRates(counts, computing, (alone,) * len(counts), take_turns=True), rates
        computing, uploading = zip(*map(side_by_side, counts), strict=True)
    both = 1 / computing[0] + 1 / uploading[0]
    return SplitRates(counts, computing, uploading), Rates(upload=1 / alone, host_read_with_upload=both)


def measure_pulls(
    ops: Ops, shards: CudaMailboxes, calls: CapturedCalls, layers: Sequence[HostLayer], share: GpuShare
) -> np.ndarray:
    """The best share of the misses to pull, for each number of them. It tries each in a captured run of layers."""
    experts, top_k = share.routing.experts, share.routing.top_k
    hidden, rng = layers[0].shape.matrices[0].columns, np.random.default_rng(0)
    used = [layers[(2 * index + 1) * len(layers) // (2 * _CALLS)] for index in range(_CALLS)]

    def share_for(tokens: int) -> float:
        x, residual = torch.from_numpy(rng.standard_normal((2, tokens, hidden), np.float32)).to(ops.device)
        weights = torch.ones(tokens, top_k).to(ops.device)
        ids = [torch.empty(tokens, top_k, dtype=torch.int32, device=ops.device) for _ in used]

        def run() -> Tensor:
            for layer, chosen in zip(used, ids, strict=True):
                calls.add_to(residual, layer, x, chosen, weights, None)
            return residual

        def seconds_for_an_expert(pulled: float) -> float:
            calls.set_pulls(used, pulled)
            drawn = rng.random((_CALLS, tokens, experts)).argsort()[..., :top_k].astype(np.int32)
            for chosen, values in zip(ids, drawn, strict=True):
                chosen.copy_(torch.from_numpy(values))
            distinct, start = sum(len(np.unique(values)) for values in drawn), time.perf_counter()
            replay()
            torch.cuda.synchronize()
            return (time.perf_counter() - start) / distinct

        replay = ops.capture(run)
        with shards.polled():
            return best_share(seconds_for_an_expert, finely=tokens > 1)

    batches = sorted({min(tokens, share.captured_tokens) for tokens in _BATCHES})
    misses = [share.routing.distinct_experts(tokens) for tokens in batches]
    return np.interp(np.arange(experts + 1), misses, [*map(share_for, batches)])
