"""Writes "tables.cuh", the header with the IQ types' lookup tables, from those in `gguf.quants`."""

import functools

import numpy as np
from gguf import quants


@functools.cache
def tables_header() -> bytes:
    levels = _literals(np.array(quants.IQ4_NL.kvalues, np.int8).view(np.uint32))
    lines = ["#pragma once", '#include "quant_bytes.cuh"', "namespace ktray {"]
    lines.append("__device__ inline Bytes16 iq4_levels() { return {{" + levels + "}}; }")
    for quant in (quants.IQ1_S, quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S):
        quant.init_grid()
        grid = np.reshape(np.asarray(quant.grid), quant.grid_shape)
        if quant is quants.IQ1_S:
            grid = 8 * (grid + 1)  # see `expand_shifted` in kernels/gpu/quant_grids.cuh
        width = grid.shape[1]
        points = _literals(grid.astype(np.uint8, order="C").view(f"u{width}"))
        lines.append(f"static __device__ const u{8 * width} kGrid{quant.__name__.replace('_', '')}[] = {{{points}}};")
    return "\n".join([*lines, "}\n"]).encode()


def _literals(words: np.ndarray) -> str:
    return ",".join(f"{word:#x}u" for word in words.ravel().tolist())
