"""What an attention back end must do. It owns the KV pages of one stage's layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
from torch import Tensor

from ktray.messages.step import Batch
from ktray.ops.base import Matrix


class Attention(Protocol):
    """Built from an `AttentionSpec` and `AttentionLimits`; only the method of its own kind is called.

    Inputs are float32 and strided as for `Ops`. Results are float32 on the CPU and float16 on a GPU.
    `layer` counts from the stage's first.
    """

    def prepare(self, batch: Batch, captured: bool) -> None:
        """Describe the step that the following calls belong to. Never called inside a capture.

        With `captured`, every sequence has one new token, and kernels that were captured after any earlier
        such call with as many sequences stay valid for this step.
        """

    def export_pages(self, pages: Sequence[int], memory: np.ndarray, rows: Sequence[int]) -> None:
        """Copies each page to its row of `memory`, which is pageable uint8 [any, layers, a layer's bytes].

        This and `import_pages` return when the copy is done. One thread at a time calls them, beside the one that runs
        steps, which they do not hold up. No step in flight writes to these pages.
        """

    def import_pages(self, pages: Sequence[int], memory: np.ndarray, rows: Sequence[int]) -> None:
        """The reverse. No step in flight uses these pages. `memory` may be read-only, with gaps between its rows."""

    def gqa(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, eps: float) -> Tensor:
        """[T, (heads + 2 kv_heads) head_dim] -> [T, heads head_dim].

        RMS-normalises each head of q and k if weights are given, rotates them, stores k and v, and attends
        causally.
        """

    def mla(self, layer: int, q_latent: Tensor, q_rope: Tensor, kv: Tensor, norm: Tensor, eps: float) -> Tensor:
        """[T, heads, rank], [T, heads, rope_dim] and [T, rank + rope_dim] -> [T, heads, rank].

        The absorbed form: RMS-normalises the latent part of `kv`, rotates its other part and `q_rope`, stores
        both parts, and attends causally with the latents as values.
        """


class Expanding(ABC):
    """An `Attention` whose `prepare` may choose the expanded form of latent attention for some sequences."""

    @abstractmethod
    def absorbing_all(self) -> AbstractContextManager[None]:
        """Steps that are prepared inside keep to the absorbed form, which takes more memory than the expanded one."""

    @abstractmethod
    def absorbed_rows(self) -> list[slice] | None:
        """The step's tokens that are left for `mla`, which takes them one after another. None if it takes them all."""

    @abstractmethod
    def mla_expanded(
        self, layer: int, query: Tensor, kv: Tensor, norm: Tensor, eps: float, to_latent: Matrix, from_latent: Matrix
    ) -> Tensor:
        """[T, heads, key_dim + rope_dim] and [T, rank + rope_dim] -> float32 [T, heads, value_dim].

        Does for the other tokens what `mla` does between its products with these two matrices, and those products.
        The absorbed rows of the result are left for the caller to fill.
        """
