"""Times a layer of latent attention on the GPU in both forms, and shows which one a stage would choose.

python -m benchmarks.mla_forms DEEPSEEK.gguf [--fp8]
"""

import argparse
import itertools
import os
import time
from array import array
from dataclasses import replace
from pathlib import Path

import torch

from ktray.attention.gpu import GpuAttention
from ktray.attention.spec import AttentionLimits, pages_for
from ktray.messages.step import Chunk
from ktray.models.blocks import MlaBlock
from ktray.models.model import Model
from ktray.ops.cuda import CudaOps
from ktray.stage.batch import make_batch

_NEW, _KNOWN = (16, 64, 128, 256, 512, 1024, 4096), (0, 4096, 32768)
_REPEATS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--fp8", action="store_true")
    options = parser.parse_args()
    model, ops, longest = Model(options.model), CudaOps(), max(_NEW) + max(_KNOWN)
    spec, block = replace(model.spec.attention, fp8=options.fp8), MlaBlock(model.spec, ops, model.layer(0))

    def back_end(form: str) -> GpuAttention:
        os.environ["KTRAY_MLA_FORM"] = form
        return GpuAttention(ops, spec, AttentionLimits(1, pages_for(longest), max(_NEW), 1, longest))

    def milliseconds(attention: GpuAttention, residual: torch.Tensor) -> float:
        for runs in (1, _REPEATS):
            started = time.perf_counter()
            for _ in range(runs):
                block(residual, attention, 0)
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - started) / _REPEATS

    *forms, free = map(back_end, ("absorbed", "expanded", ""))
    print("| known tokens | new | absorbed, ms | expanded, ms | chosen |\n|---|---|---|---|---|")
    for known, new in itertools.product(_KNOWN, _NEW):
        batch = make_batch([Chunk((0,) * new, known, array("i", range(pages_for(known + new))), None)])
        for attention in (*forms, free):
            attention.prepare(batch, captured=False)
        residual = torch.randn(new, model.spec.hidden, device=ops.device)
        absorbed, expanded = (milliseconds(attention, residual) for attention in forms)
        chosen = "absorbed" if free.absorbed_rows() is None else "expanded"
        print(f"| {known:,} | {new:,} | {absorbed:.2f} | {expanded:.2f} | {chosen} |", flush=True)


if __name__ == "__main__":
    main()
