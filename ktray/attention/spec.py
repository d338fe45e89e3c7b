"""The kinds of attention, as data. Each kind decides its cache layout. Imports no torch."""

from dataclasses import dataclass

import numpy as np

PAGE_SIZE = 16  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Rope:
    """Rotates pairs of channels: (2i, 2i + 1) if `interleaved`, else (i, i + half)."""

    frequencies: tuple[float, ...]  # radians per position, one for each pair
    interleaved: bool
    magnitude: float = 1.0

    def rotation(self, positions: np.ndarray) -> np.ndarray:
        """float32 [T, 2, pairs]: cosines, then sines, times the magnitude."""
        angles = positions.astype(np.float32)[:, None] * np.array(self.frequencies, np.float32)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.float32(self.magnitude)


@dataclass(frozen=True)
class GqaSpec:
    """Grouped-query attention. The cache holds float16 keys and values; RoPE may leave out the end of a head."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope

    @property
    def cache_bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * 2


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention. The cache holds one float16 latent and one rotated key per token."""

    heads: int
    rank: int
    rope_dim: int
    scale: float
    rope: Rope

    @property
    def cache_bytes_per_token(self) -> int:
        return (self.rank + self.rope_dim) * 2


AttentionSpec = GqaSpec | MlaSpec


@dataclass(frozen=True)
class AttentionLimits:
    """What one stage's attention must be able to hold. Every buffer is sized from this."""

    layers: int
    pages: int
    max_tokens: int  # in a step
    max_sequences: int  # in a step
    context_length: int
