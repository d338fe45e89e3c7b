"""Attention over the paged cache on any GPU, in float16 or FP8, by kernels/gpu/paged_attention.cu."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ktray.attention import workspace
from ktray.attention.spec import AttentionSpec, GqaSpec
from ktray.attention.step_buffers import StepBuffers
from ktray.messages.step import Batch
from ktray.ops.nvrtc import Kernel, load_all

_SHORTEST_SHARE = 64  # tokens
_MOST_SHARES = 256  # the merge takes them one after another
_FULL_WAVE = 0.8
_LINE_PADDING = 16  # bytes

MERGE = Kernel("paged_attention.cu", "ktray::merge_shares")


class _Tiles(NamedTuple):
    """One of the structs in kernels/gpu/page_tiles.cuh."""

    name: str
    threads: int
    shared_bytes: int


def _tiles_for(spec: AttentionSpec) -> _Tiles:
    if isinstance(spec, GqaSpec):
        size, line = spec.head_dim, 4 * spec.head_dim + _LINE_PADDING
        if spec.fp8:
            return _Tiles(f"Fp8GqaTiles<{size}>", 128, 32 * (line + 2 * size))
        tokens, groups = 64 if size == 64 else 32, workspace.block_rows(spec) // 64
        return _Tiles(f"GqaTiles<{size}, {tokens}, {groups}>", 128, 2 * tokens * line)
    line = 2 * (spec.rank + spec.rope_dim) + _LINE_PADDING
    if spec.fp8:
        return _Tiles("Fp8MlaTiles", 256, 32 * (line + spec.rank + 2 * spec.rope_dim))
    return _Tiles("MlaTiles", 256, 2 * 32 * line)


@functools.cache
def _kernel(tiles: _Tiles) -> Kernel:
    return Kernel("paged_attention.cu", f"ktray::attend_pages<ktray::{tiles.name}>", tiles.shared_bytes)


def kernel_for(spec: AttentionSpec) -> Kernel:
    return _kernel(_tiles_for(spec))


class _Work(ctypes.Structure):
    """See kernels/gpu/paged_attention.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("query_offsets", "page_offsets", "lengths", "pages")),
        *((name, ctypes.c_void_p) for name in ("block_offsets", "merge_offsets", "part_offsets")),
        *((name, ctypes.c_void_p) for name in ("part_means", "part_weights")),
        *((name, ctypes.c_int32) for name in ("sequences", "heads", "kv_heads")),
        ("scale", ctypes.c_float),
    )


class PagedAttention:
    """Shares each context out among blocks, in proportion to its part of the step's work, and merges their results."""

    def __init__(self, spec: AttentionSpec, step: StepBuffers, partial_results: Tensor, multiprocessors: int) -> None:
        self._kernel, self._threads = kernel_for(spec), _tiles_for(spec).threads
        load_all([self._kernel, MERGE])
        self._heads, self._kv_heads = spec.heads, spec.kv_heads if isinstance(spec, GqaSpec) else 1
        self._value_size, self._block_rows = workspace.value_size(spec), workspace.block_rows(spec)
        blocks = workspace.sharing_blocks(spec, multiprocessors)
        self._sharing_blocks = blocks // self._kv_heads  # for each KV head
        self._offsets = step.host["totals"].numpy().reshape(3, -1)
        weights = partial_results[2 * blocks * self._block_rows * self._value_size :]
        buffers = [step.gpu[name] for name in ("query_offsets", "page_offsets", "lengths", "pages")]
        buffers += [*step.gpu["totals"].view(3, -1), partial_results, weights]
        self._work = _Work(*(buffer.data_ptr() for buffer in buffers), 0, spec.heads, self._kv_heads, spec.scale)
        self._blocks = self._merged_tokens = 0

    def plan(self, batch: Batch, sequences: int, captured: bool) -> None:
        """For that many of the batch's first sequences. Writes to the step's pinned buffer."""
        tokens, lengths = np.diff(batch.query_offsets[: sequences + 1]), batch.lengths[:sequences].astype(np.int64)
        row_blocks = -(-tokens * (self._heads // self._kv_heads) // self._block_rows)
        # One wave of blocks writes the fewest partial results. Two are taken if one would leave much of the GPU idle.
        # Shares are rounded down, so the blocks that write partial results are never more than there is room for.
        fair = self._sharing_blocks * lengths // (row_blocks @ lengths)
        if row_blocks @ (fair // 2) >= _FULL_WAVE * self._sharing_blocks / 2:
            fair //= 2
        shares = np.minimum(fair, lengths // _SHORTEST_SHARE).clip(1, _MOST_SHARES)
        merged = tokens * (shares > 1)
        self._offsets[:, 1 : sequences + 1] = np.cumsum([row_blocks * shares, merged, merged * shares], axis=1)
        self._work.sequences = sequences
        if captured:  # the grids must do for any lengths
            self._blocks, self._merged_tokens = int(row_blocks.sum()) + self._sharing_blocks, sequences
        else:
            self._blocks, self._merged_tokens, _ = self._offsets[:, sequences].tolist()

    def attend(self, out: Tensor, queries: Tensor, pages: Sequence[Tensor]) -> None:
        """`out` and `queries` are float16 [T, heads, channels], and `pages` are the parts of one layer's cache."""
        self._kernel(self._blocks * self._kv_heads, self._threads, out, queries, pages[0], pages[-1], self._work)
        MERGE((self._merged_tokens, self._heads), self._value_size // 2, out, self._work)
