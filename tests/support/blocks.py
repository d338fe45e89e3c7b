"""Random weights of every type, and the instruction sets to run them on."""

import ctypes
import mmap
import os
from contextlib import contextmanager

import numpy as np

from ktray import _native
from ktray.weights.quant import BF16, F16, F32, Q4_K, Q6_K, Q8_0
from ktray.weights.weight import Weight

ISAS = _native.supported_isas()

# Where a block keeps its float16 steps, and a size for each that makes weights of about 1.
_STEPS = {Q8_0: {0: 1 / 64}, Q4_K: {0: 1 / 256, 2: 1 / 32}, Q6_K: {208: 1 / 1024}}


def cpus(threads):
    """That many CPUs, repeating some on a small machine."""
    allowed = sorted(os.sched_getaffinity(0))
    return [allowed[thread % len(allowed)] for thread in range(threads)]


@contextmanager
def instruction_set(name):
    previous = _native.current_isa()
    _native.select_isa(name)
    try:
        yield
    finally:
        _native.select_isa(previous)


def random_weight(quant, *shape, seed=0, size=1.0):
    """Weights of about `size`. Codes and scales are random bits, so every field takes its whole range."""
    rng = np.random.default_rng([seed, *shape])
    if quant.is_float:
        values = rng.standard_normal(shape, np.float32) * np.float32(size)
        stored = {F32: values, F16: values.astype(np.float16), BF16: (values.view("u4") >> 16).astype("u2")}
        return Weight(quant, stored[quant].view(np.uint8))
    blocks = rng.integers(0, 256, (np.prod(shape) // quant.block_size, quant.block_bytes), np.uint8)
    signs = rng.choice([-1, 1], (len(blocks), 1))
    for offset, step in _STEPS[quant].items():
        steps = signs * rng.uniform(0.5, 1, signs.shape) * step * size
        blocks[:, offset : offset + 2] = steps.astype(np.float16).view(np.uint8)
    return Weight(quant, blocks.reshape(*shape[:-1], quant.row_bytes(shape[-1])))


def fenced(weight, at_end=True):
    """A read-only copy that ends (or starts) beside an unreadable page, so that a stray read crashes."""
    size = weight.data.size
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    start = mmap.PAGESIZE + (room - size if at_end else 0)
    data = memory[start : start + size].reshape(weight.data.shape)
    data[...] = weight.data
    data.flags.writeable = False
    for fence in (0, mmap.PAGESIZE + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), mmap.PAGESIZE, 0) == 0
    return Weight(weight.type, data)


def int8_variance(x, quant):
    """The variance that the CPU's rounding of activations adds to each of `x`, for weights of this type."""
    if quant.is_float:
        return np.zeros(x.shape)
    blocks = np.abs(x).reshape(*x.shape[:-1], -1, quant.block_size)
    return np.repeat((blocks.max(-1) / 127) ** 2 / 12, quant.block_size, axis=-1)
