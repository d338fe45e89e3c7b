"""Random weights of every type, and the instruction sets to run them on."""

import ctypes
import mmap
import os
from contextlib import contextmanager

import numpy as np

from ktray import _native
from ktray.weights.quant import BF16, F16, F32, FP8, IQ1_M, MXFP4
from ktray.weights.weight import Weight

ISAS = _native.supported_isas()

# Where a block keeps its float16 steps, and a size for each that makes weights of about 1.
_STEPS = {
    "Q4_0": {0: 1 / 4},
    "Q4_1": {0: 1 / 4, 2: -2},
    "Q5_0": {0: 1 / 8},
    "Q5_1": {0: 1 / 8, 2: -2},
    "Q8_0": {0: 1 / 64},
    "Q2_K": {80: 1 / 12, 82: 1 / 8},
    "Q3_K": {108: 1 / 32},
    "Q4_K": {0: 1 / 256, 2: 1 / 32},
    "Q5_K": {0: 1 / 512, 2: 1 / 32},
    "Q6_K": {208: 1 / 1024},
    "IQ1_S": {0: 1 / 6},
    "IQ2_XXS": {0: 1 / 40},
    "IQ2_XS": {0: 1 / 40},
    "IQ2_S": {0: 1 / 40},
    "IQ3_XXS": {0: 1 / 128},
    "IQ3_S": {0: 1 / 128},
    "IQ4_NL": {0: 1 / 64},
    "IQ4_XS": {0: 1 / 1024},
}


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
    set_steps(quant, blocks, rng, size)
    return Weight(quant, blocks.reshape(*shape[:-1], quant.row_bytes(shape[-1])))


def set_steps(quant, blocks, rng, size=1.0):
    """Overwrite the floats in [count, block bytes], so that the weights are finite and of about `size`."""
    signs = rng.choice([-1, 1], (len(blocks), 1))

    def steps(step):
        return signs * rng.uniform(0.5, 1, signs.shape) * step * size

    if quant == FP8:
        blocks[blocks & 0x7F == 0x7F] = 0  # NaN
        blocks[:, 128:] = steps(1 / 64).astype(np.float32).view(np.uint8)
    elif quant == MXFP4:
        blocks[:, :1] = 127 + np.round(np.log2(abs(steps(1 / 2))))
    elif quant == IQ1_M:
        nibbles = steps(1 / 6).astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 0x0F
        blocks[:, 49::2] = blocks[:, 49::2] & 0x0F | nibbles << 4
    else:
        for offset, step in _STEPS[quant.name].items():
            blocks[:, offset : offset + 2] = steps(step).astype(np.float16).view(np.uint8)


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
    if quant.is_float or quant == FP8:
        return np.zeros(x.shape)
    blocks = np.abs(x).reshape(*x.shape[:-1], -1, quant.block_size)
    return np.repeat((blocks.max(-1) / 127) ** 2 / 12, quant.block_size, axis=-1)
