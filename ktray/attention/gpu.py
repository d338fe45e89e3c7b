"""`Attention` on a GPU: kernels/gpu/attention.cu rotates and stores a step's tokens, and then a kernel attends.

That is paged.py's kernel, with three exceptions. A captured step of grouped-query attention in float16 is so short that
launches dominate it, so kernels/gpu/gqa_decode.cu does everything in one. Latent attention takes its expanded form
(expanded.py) for long chunks, and on Hopper FlashInfer's faster kernel (flashinfer_mla.py) for the others.

All batch sizes and all graphs share one set of buffers. A graph fixes only the layout of the plan, which
in a decode step depends on the number of sequences alone. `prepare` rewrites the contents before each step.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ktray.attention import workspace
from ktray.attention.base import Expanding
from ktray.attention.expanded import ExpandedAttention
from ktray.attention.flashinfer_mla import FlashInferMla
from ktray.attention.forms import FormChooser, Split
from ktray.attention.mover import PageMover
from ktray.attention.paged import PagedAttention
from ktray.attention.spec import PAGE_SIZE, AttentionLimits, AttentionSpec, GqaSpec, MlaSpec
from ktray.attention.step_buffers import StepBuffers
from ktray.attention.toolkit import BuildError
from ktray.messages.step import Batch
from ktray.ops.base import Matrix
from ktray.ops.cuda import CudaOps
from ktray.ops.nvrtc import Kernel, load_all

_GQA_STORE = Kernel("attention.cu", "ktray::gqa_store")
_GQA_STORE_FP8 = Kernel("attention.cu", "ktray::gqa_store_fp8")
_MLA_STORE = Kernel("attention.cu", "ktray::mla_store", overlaps=True)
GQA_DECODE = {
    size: Kernel("gqa_decode.cu", f"ktray::gqa_decode<{size}>", overlaps=True) for size in workspace.GQA_HEAD_DIMS
}
_HEADS_PER_BLOCK = 4
# See kernels/gpu/gqa_decode.cu.
_DECODE_HEADS, _DECODE_BLOCK, _MOST_SHARES = 8, (32, 10), 32
_DECODE_BLOCKS = 1024  # in a launch; those that a short context does not need still take a moment to end


class _Rope(ctypes.Structure):
    """See kernels/gpu/heads.cuh."""

    _fields_ = (
        ("frequencies", ctypes.c_void_p),
        ("positions", ctypes.c_void_p),
        ("pairs", ctypes.c_int32),
        ("interleaved", ctypes.c_int32),
        ("magnitude", ctypes.c_float),
    )


class _GqaStep(ctypes.Structure):
    """See kernels/gpu/heads.cuh."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "qkv", "q_norm", "k_norm", "slots")),
        *((name, ctypes.c_int32) for name in ("stride", "heads", "kv_heads")),
        ("eps", ctypes.c_float),
    )


class _Contexts(ctypes.Structure):
    """See kernels/gpu/gqa_decode.cu."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("lengths", "page_offsets", "pages", "partial", "arrivals")),
        ("scale", ctypes.c_float),
    )


class GpuAttention(Expanding):
    """The constructor builds or loads every kernel, so it should run before weights are read."""

    def __init__(self, ops: CudaOps, spec: AttentionSpec, limits: AttentionLimits) -> None:
        workspace.check_supported(spec)
        self.notes: list[str] = []  # for the user
        self._spec = spec
        self._device = device = ops.device
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count

        size = workspace.partial_result_bytes(spec, multiprocessors)
        self._partial_results = torch.zeros(size, dtype=torch.uint8, device=device)
        self._step = StepBuffers(spec, limits, device)
        self._paged = self._open_paged(ops, limits, multiprocessors)
        self.uses_flashinfer = isinstance(self._paged, FlashInferMla)
        self._forms = self._expanded = None
        if isinstance(spec, GqaSpec):
            load_all([_GQA_STORE_FP8] if spec.fp8 else [_GQA_STORE, GQA_DECODE[spec.head_dim]])
        else:
            _MLA_STORE.load()
            if workspace.can_expand(spec):
                self._forms = FormChooser(spec, multiprocessors, self.uses_flashinfer)
                self._expanded = ExpandedAttention(ops, spec, limits)

        # Grouped-query attention in float16 keeps keys and values apart. Other caches have one part.
        parts = 2 if isinstance(spec, GqaSpec) and not spec.fp8 else 1
        part_bytes = PAGE_SIZE * spec.cache_bytes_per_token // parts
        # Zeros, because a kernel may multiply the unused end of a page by a zero probability.
        cache = torch.zeros(limits.layers, parts, limits.pages, part_bytes, dtype=torch.uint8, device=device)
        self._caches = [layer.unbind() for layer in cache]
        self._mover = PageMover(cache)

        self._frequencies = torch.tensor(spec.rope.frequencies, dtype=torch.float32, device=device)
        self._rope = _Rope(
            self._frequencies.data_ptr(),
            self._step.gpu["positions"].data_ptr(),
            len(spec.rope.frequencies),
            spec.rope.interleaved,
            spec.rope.magnitude,
        )
        self._arrivals = torch.zeros(limits.max_sequences * spec.heads, dtype=torch.int32, device=device)
        self._decodes_in_one_launch = False
        self._split: Split | None = None

    def prepare(self, batch: Batch, captured: bool) -> None:
        spec, step = self._spec, self._step
        self._decodes_in_one_launch = captured and isinstance(spec, GqaSpec) and not spec.fp8
        self._split = split = self._forms.split(batch) if self._forms and not captured else None
        sequences = len(batch.lengths)
        if split:
            batch, sequences = split.batch, sequences - len(split.expanded)
        step.write(batch)
        if sequences and not self._decodes_in_one_launch:
            self._paged.plan(batch, sequences, captured)
        step.upload(batch, self.uses_flashinfer)

    def export_pages(self, pages: Sequence[int], memory: np.ndarray, rows: Sequence[int]) -> None:
        self._mover.export_pages(pages, memory, rows)

    def import_pages(self, pages: Sequence[int], memory: np.ndarray, rows: Sequence[int]) -> None:
        self._mover.import_pages(pages, memory, rows)

    def gqa(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float) -> Tensor:
        spec, step = self._spec, self._step.gpu
        assert isinstance(spec, GqaSpec)
        tokens = qkv.shape[0]
        keys, values = self._caches[layer][0], self._caches[layer][-1]
        addresses = (None if x is None else x.data_ptr() for x in (keys, values, qkv, q_norm, k_norm, step["slots"]))
        description = _GqaStep(*addresses, qkv.stride(0), spec.heads, spec.kv_heads, eps)
        out = self._halves(tokens, spec.head_dim)
        if self._decodes_in_one_launch:
            self._decode(spec, out, description)
        else:
            queries, store = self._halves(tokens, spec.head_dim), _GQA_STORE_FP8 if spec.fp8 else _GQA_STORE
            shape = _warp_per_head(tokens, spec.heads + 2 * spec.kv_heads)
            store(*shape, queries, description, spec.head_dim, self._rope)
            self._paged.attend(out, queries, self._caches[layer])
        return out.view(tokens, -1)

    def mla(self, layer: int, q_latent: Tensor, q_rope: Tensor, kv: Tensor, norm: Tensor, eps: float) -> Tensor:
        queries = self._store_latents(layer, q_latent, q_rope, kv, norm, eps)
        out = self._halves(len(kv), q_latent.shape[2])
        self._paged.attend(out, queries, self._caches[layer])
        return out

    @contextlib.contextmanager
    def absorbing_all(self) -> Iterator[None]:
        forms, self._forms = self._forms, None
        try:
            yield
        finally:
            self._forms = forms

    def absorbed_rows(self) -> list[slice] | None:
        return self._split.absorbed_rows if self._split else None

    def mla_expanded(
        self, layer: int, query: Tensor, kv: Tensor, norm: Tensor, eps: float, to_latent: Matrix, from_latent: Matrix
    ) -> Tensor:
        assert self._split
        assert self._expanded
        batch, pages = self._split.batch, self._caches[layer][0]
        self._expanded.use_weights(to_latent, from_latent)
        out = query.new_empty(*query.shape[:2], from_latent.rows)
        for sequence in self._split.expanded:
            rows, index = sequence.rows, sequence.index
            q_plain, q_rope = query[rows].tensor_split([to_latent.columns], dim=-1)
            queries = self._store_latents(layer, q_plain, q_rope, kv[rows], norm, eps, int(batch.query_offsets[index]))
            table = self._step.gpu["pages"][int(batch.page_offsets[index]) :]
            self._expanded.attend(out[rows], queries, pages, table, int(batch.lengths[index]))
        return out

    def _open_paged(
        self, ops: CudaOps, limits: AttentionLimits, multiprocessors: int
    ) -> PagedAttention | FlashInferMla:
        spec = self._spec
        if ops.hopper and isinstance(spec, MlaSpec) and workspace.suits_flashinfer(spec, limits):
            try:
                return FlashInferMla(spec, self._step, self._partial_results)
            except BuildError as error:
                self.notes.append(f"long contexts will be slower without FlashInfer: {error}")
        return PagedAttention(spec, self._step, self._partial_results, multiprocessors)

    def _store_latents(
        self, layer: int, q_plain: Tensor, q_rope: Tensor, kv: Tensor, norm: Tensor, eps: float, first: int = 0
    ) -> Tensor:
        """For the tokens that begin at `first` in the step's buffers. Returns their queries, rotated, in float16."""
        spec, step = self._spec, self._step.gpu
        tokens, heads, width = q_plain.shape
        queries = self._halves(tokens, width + q_rope.shape[2])
        rope = _Rope.from_buffer_copy(self._rope)
        rope.positions += 4 * first
        _MLA_STORE(
            *_warp_per_head(tokens, heads + 1),
            queries,
            self._caches[layer][0],
            q_plain,
            *q_plain.stride()[:2],
            q_rope,
            *q_rope.stride()[:2],
            kv,
            kv.stride(0),
            norm,
            float(eps),
            step["slots"][first:],
            heads,
            width,
            spec.fp8,
            rope,
        )
        return queries

    def _decode(self, spec: GqaSpec, out: Tensor, description: _GqaStep) -> None:
        sequences, step = out.shape[0], self._step.gpu
        blocks = spec.kv_heads * -(-spec.heads // spec.kv_heads // _DECODE_HEADS)
        room = len(self._partial_results) // (4 * sequences * spec.heads * (spec.head_dim + 1))
        shares = max(1, min(_MOST_SHARES, room, _DECODE_BLOCKS // (sequences * blocks)))
        buffers = step["lengths"], step["page_offsets"], step["pages"], self._partial_results, self._arrivals
        contexts = _Contexts(*(buffer.data_ptr() for buffer in buffers), spec.scale)
        GQA_DECODE[spec.head_dim]((shares, blocks, sequences), _DECODE_BLOCK, out, description, contexts, self._rope)

    def _halves(self, tokens: int, width: int) -> Tensor:
        return torch.empty(tokens, self._spec.heads, width, dtype=torch.float16, device=self._device)


def _warp_per_head(tokens: int, heads: int) -> tuple[tuple[int, int], tuple[int, int]]:
    return (tokens, -(-heads // _HEADS_PER_BLOCK)), (32, _HEADS_PER_BLOCK)
