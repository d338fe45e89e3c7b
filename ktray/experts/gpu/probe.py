"""Measures a GPU's own limits, before the model takes its memory."""

import itertools
from collections.abc import Callable

import torch

from ktray.messages.rates import Rates
from ktray.ops.nvrtc import Kernel

READS = Kernel("probe.cu", "ktray::probe_reads")
PRODUCTS = Kernel("probe.cu", "ktray::probe_products")
_BYTES = 256 << 20  # several times the largest cache
_THREADS, _BLOCKS_EACH = 256, 4
_PASSES, _ROUNDS = 8, 2048
_ROUND_OPERATIONS = 8 * 2 * 16 * 16 * 8  # of a warp


def measure_gpu(device: torch.device) -> Rates:
    blocks = _BLOCKS_EACH * torch.cuda.get_device_properties(device).multi_processor_count
    data = torch.empty(min(_BYTES, torch.cuda.mem_get_info(device)[0] // 8) // 16, 16, dtype=torch.uint8, device=device)
    read = _PASSES * data.nbytes / _seconds(READS, blocks, _THREADS, data, data, len(data), _PASSES)
    operations = blocks * _THREADS // 32 * _ROUNDS * _ROUND_OPERATIONS
    rates = Rates(gpu_read=read, gpu_operations=operations / _seconds(PRODUCTS, blocks, _THREADS, data, _ROUNDS))
    del data
    torch.cuda.empty_cache()
    return rates


def _seconds(kernel: Callable[..., None], *arguments: object) -> float:
    """The best of a few, since another stage may be using the GPU."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for mark in marks:
        kernel(*arguments)
        mark.record()
    marks[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(marks)) / 1000
