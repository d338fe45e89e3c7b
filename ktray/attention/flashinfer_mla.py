"""The absorbed form of latent attention by FlashInfer's FlashAttention-3 kernel, which runs only on Hopper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ktray.attention import flashinfer_build
from ktray.attention.spec import PAGE_SIZE, MlaSpec
from ktray.attention.step_buffers import StepBuffers
from ktray.messages.step import Batch

_CAUSAL = 1  # FlashInfer's code for the mask. Its functions take no keywords, hence the comments at each call.


class FlashInferMla:
    """Has the methods of `PagedAttention`. The constructor raises `BuildError` if the kernel cannot be compiled."""

    def __init__(self, spec: MlaSpec, step: StepBuffers, partial_results: Tensor) -> None:
        self._module = flashinfer_build.load_mla()
        self._spec, self._step, self._partial_results = spec, step, partial_results
        self._plan_layout: Any = None
        self._views: dict[int, Sequence[Tensor]] = {}  # of each layer's latents and rotated keys, by its address

    def plan(self, batch: Batch, sequences: int, captured: bool) -> None:
        step = self._step
        self._plan_layout, _ = self._module.plan(
            self._partial_results,
            step.gpu["flashinfer_plan"],
            step.host["flashinfer_plan"],
            step.host["query_offsets"],
            step.host["page_offsets"],
            step.host["lengths"][:sequences],  # it counts these
            self._spec.heads,
            self._spec.rank,
            True,  # causal
        )

    def attend(self, out: Tensor, queries: Tensor, pages: Sequence[Tensor]) -> None:
        spec, step, (cache,) = self._spec, self._step.gpu, pages
        widths = [spec.rank, spec.rope_dim]
        if cache.data_ptr() not in self._views:
            self._views[cache.data_ptr()] = cache.view(torch.float16).unflatten(1, (PAGE_SIZE, -1)).split(widths, -1)
        self._module.run(
            self._partial_results,
            step["flashinfer_plan"],
            self._plan_layout,
            *queries.split(widths, dim=-1),
            *self._views[cache.data_ptr()],
            step["pages"],
            out,
            None,  # log-sum-exp
            _CAUSAL,
            spec.heads,
            PAGE_SIZE,
            float(spec.scale),
            False,  # the base of the log-sum-exp
            1.0,  # three scales for an 8-bit cache
            1.0,
            None,
        )
