"""Times one layer of attention on the GPU, storing the new tokens included, with the Hopper paths on and off.

python -m benchmarks.attention
"""

import time
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from ktray.attention.gpu import GpuAttention
from ktray.attention.spec import AttentionLimits, AttentionSpec, GqaSpec, MlaSpec, Rope, pages_for
from ktray.messages.step import Chunk
from ktray.ops.cuda import CudaOps
from ktray.stage.batch import make_batch

_STEPS = [(1024, 1), (32768, 1), (131000, 1), (32768, 64), (32768, 512), (0, 4096), (12288, 4096)]  # known, new
_LIMITS = AttentionLimits(layers=1, pages=pages_for(131072), max_tokens=4096, max_sequences=1, context_length=131072)
_RUNS = 5


def _rope(size: int) -> Rope:
    return Rope(tuple(1e4 ** (-2 * pair / size) for pair in range(size // 2)), interleaved=False)


def _layer(attention: GpuAttention, spec: AttentionSpec, tokens: int) -> Callable[[], Tensor]:
    if isinstance(spec, GqaSpec):
        qkv = torch.randn(tokens, (spec.heads + 2 * spec.kv_heads) * spec.head_dim, device="cuda")
        return lambda: attention.gqa(0, qkv, None, None, 1e-6)
    rows, norm = torch.randn(tokens, spec.heads + 1, 576, device="cuda"), torch.ones(512, device="cuda")
    return lambda: attention.mla(0, rows[:, 1:, :512], rows[:, 1:, 512:], rows[:, 0], norm, 1e-6)


def _microseconds(ops: CudaOps, attention: GpuAttention, spec: AttentionSpec, known: int, new: int) -> float:
    chunk = Chunk((0,) * new, known, array("i", range(pages_for(known + new))), None)
    attention.prepare(make_batch([chunk]), captured=new == 1)
    layer = _layer(attention, spec, new)
    layer()
    replay = ops.capture(lambda: [layer() for _ in range(_RUNS)][-1])
    for _ in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        replay()
        torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - started) / _RUNS


def main() -> None:
    qwen, deepseek = GqaSpec(32, 4, 128, 128**-0.5, _rope(128)), MlaSpec(128, 512, 64, 0.07, _rope(64))
    rows = {"Qwen3-30B": (qwen, False), "DeepSeek-V3": (deepseek, False), "DeepSeek-V3, Hopper": (deepseek, True)}
    print(f"| µs for known + new tokens | {' | '.join(f'{known:,} + {new:,}' for known, new in _STEPS)} |")
    print("|---" * (len(_STEPS) + 1) + "|")
    for name, (spec, hopper) in rows.items():
        ops = CudaOps(hopper)
        attention = GpuAttention(ops, spec, _LIMITS)
        times = (f"{_microseconds(ops, attention, spec, *step):,.0f}" for step in _STEPS)
        print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
