"""Launches the sampling kernel."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from ktray.messages.generation import Sampling
from ktray.ops.nvrtc import Kernel

SAMPLE = Kernel("sample.cu", "ktray::sample")

_ROWS_PER_LAUNCH = 64
_BLOCKS, _LOGITS_PER_BLOCK = 64, 8192  # no more blocks than a small GPU runs at once


class _Draw(ctypes.Structure):
    """See kernels/gpu/sample.cu."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("position", ctypes.c_int32),
        ("top_k", ctypes.c_int32),
        ("temperature", ctypes.c_float),
        ("top_p", ctypes.c_float),
    )


def sample(logits: Tensor, sampling: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    rows, vocabulary = logits.shape
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    draws = [
        _Draw(rule.seed, position, min(rule.top_k, vocabulary), rule.temperature, rule.top_p)
        for rule, position in zip(sampling, positions, strict=True)
    ]
    for first in range(0, rows, _ROWS_PER_LAUNCH):
        part = draws[first : first + _ROWS_PER_LAUNCH]
        packed = (_Draw * _ROWS_PER_LAUNCH)(*part)
        shares = max(1, min(_BLOCKS // len(part), -(-vocabulary // _LOGITS_PER_BLOCK)))
        SAMPLE((len(part), shares), 1024, tokens[first:], logits[first:], logits.stride(0), vocabulary, packed)
    return tokens
