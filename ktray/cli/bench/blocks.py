"""Random quant blocks, made directly: quantising gigabytes of random floats would take minutes."""

import math

import gguf
import numpy as np

from ktray.weights.quant import F32, IQ1_S, Q2_K, Q4_K, Q6_K, Q8_0, QuantType


def random_blocks(type: QuantType, count: int, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """uint8 [count, block bytes], holding weights of mean zero. A bias would push all tokens the same way."""
    if type == F32:
        return (rng.standard_normal((count, 1), np.float32) * np.float32(deviation)).view(np.uint8)
    blocks = rng.integers(256, size=(count, type.block_bytes), dtype=np.uint8)
    _SET_SCALES[type](blocks, deviation)
    return blocks


def _scale_iq1_s(blocks: np.ndarray, deviation: float) -> None:
    # Any bits are valid codes, scales and shifts. Their deviation depends on the codebook, so it is measured.
    blocks[:, :2] = _halves(1)
    step = deviation / gguf.dequantize(blocks[:4096], gguf.GGMLQuantizationType.IQ1_S).std()
    blocks[:, :2] = _halves(step)
    blocks[::2, :2] = _halves(-step)  # the codebook's mean is not quite zero


def _scale_q2_k(blocks: np.ndarray, deviation: float) -> None:
    step = _step(deviation, levels=4)
    blocks[:, :16] = 0x11  # sixteen scales and minimums of 1
    blocks[:, 80:] = _halves(step, 1.5 * step)


def _scale_q4_k(blocks: np.ndarray, deviation: float) -> None:
    step = _step(deviation, levels=16)
    blocks[:, :4] = _halves(step, 7.5 * step)
    blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # eight scales and eight minimums of 1, packed


def _scale_q6_k(blocks: np.ndarray, deviation: float) -> None:
    # The codes run from -32 to 31; scales of random sign cancel their mean.
    blocks[:, 192:208] = np.where(blocks[:, 192:208] & 1, 1, 0xFF)
    blocks[:, 208:] = _halves(_step(deviation, levels=64))


def _scale_q8_0(blocks: np.ndarray, deviation: float) -> None:
    blocks[blocks == 0x80] = 0  # quantisers never produce -128
    blocks[:, :2] = _halves(_step(deviation, levels=255))


def _step(deviation: float, levels: int) -> float:
    """The spacing at which equally likely levels have this standard deviation."""
    return deviation / math.sqrt((levels**2 - 1) / 12)


def _halves(*values: float) -> np.ndarray:
    return np.array(values, np.float16).view(np.uint8)


_SET_SCALES = {IQ1_S: _scale_iq1_s, Q2_K: _scale_q2_k, Q4_K: _scale_q4_k, Q6_K: _scale_q6_k, Q8_0: _scale_q8_0}
BLOCK_TYPES = {type.name: type for type in _SET_SCALES}
