"""Long contexts on a GPU without their prefill: torch builds the pages, and they are imported."""

from array import array

import numpy as np
import torch

from ktray.attention.gpu import GpuAttention
from ktray.attention.spec import PAGE_SIZE, AttentionLimits, GqaSpec, pages_for
from ktray.messages.step import Chunk
from ktray.stage.batch import make_batch
from tests.attention.driver import Driver, as_stored
from tests.attention.records import parts_of, records


class Contexts(Driver):
    """A sequence for each of `shapes`: how many tokens it has in the cache, and how many new ones follow."""

    def __init__(self, ops, spec, shapes):
        self.shapes = shapes
        counts = [pages_for(known + new) for known, new in shapes]
        tokens = sum(new for _, new in shapes)
        limits = AttentionLimits(1, sum(counts), tokens, len(shapes), PAGE_SIZE * max(counts))
        super().__init__(ops, GpuAttention(ops, spec, limits), spec)
        self._tables = np.split(np.random.default_rng(0).permutation(limits.pages), np.cumsum(counts)[:-1])
        generator = torch.Generator().manual_seed(2)
        self._entries = [_random_entries(spec, PAGE_SIZE * count, generator) for count in counts]

    def fill(self):
        for table, entries in zip(self._tables, self._entries, strict=True):
            self.attention.import_pages(
                table.tolist(), records(parts_of(self.spec, *entries))[:, None], range(len(table))
            )

    def prepare_step(self, starts=None, captured=False):
        """Each sequence's new tokens follow its known ones, unless `starts` says otherwise."""
        starts = starts or [known for known, _ in self.shapes]
        chunks = [
            Chunk((0,) * new, start, array("i", table[: pages_for(start + new)].tolist()), None)
            for start, (_, new), table in zip(starts, self.shapes, self._tables, strict=True)
        ]
        self.attention.prepare(make_batch(chunks), captured)

    def stored(self, sequence, k, v):
        """All of its keys and values as the cache rounds them, given those of its new tokens."""
        known, (old_k, old_v) = self.shapes[sequence][0], self._entries[sequence]
        return as_stored(self.spec, torch.cat([old_k[:known].double(), k]), torch.cat([old_v[:known].double(), v]))


def _random_entries(spec, tokens, generator):
    """Keys and values. Their sizes vary, so that neighbours have different scales in FP8."""

    def runs(heads, size):
        sizes = 2 ** (2 * torch.rand(tokens, heads, 1, generator=generator) - 1.5)
        return torch.randn(tokens, heads, size, generator=generator) * sizes

    if isinstance(spec, GqaSpec):
        return runs(spec.kv_heads, spec.head_dim), runs(spec.kv_heads, spec.head_dim)
    latents = runs(1, spec.rank)
    return torch.cat([latents, runs(1, spec.rope_dim)], -1), latents
