"""Times llama.cpp in process, without HTTP or sampling, with the routed experts in host memory.

`benchmarks.versus_llama` starts it, once for each way of loading the model. It prints a line when the model is loaded,
reads a JSON list of `Trial`s, and prints a JSON line for each as it ends.
"""

import ctypes
import itertools
import json
import math
import os
import random
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ktray.planner.hardware import probe_gpus

# Mapped experts are pageable. Pinned ones upload at the speed of PCIe. Repacked ones suit the CPU's kernels.
LOADS = ("pinned", "mapped", "repacked")
_PREFILL_RUNS = 2  # of which the faster counts
_DECODE_TOKENS, _LEAST_STEPS = 32, 9  # the median step counts


@dataclass(frozen=True)
class Context:
    chunk_size: int
    kv_tokens: int
    max_sequences: int
    stream_experts: bool  # to the GPU, for a prompt
    cache_bytes: int = 0
    cpu_share: float = 0  # of the cache's misses; the others are uploaded, and then cached


@dataclass(frozen=True)
class Trial:
    row: str
    context: Context
    threads: int
    prompt: int = 0  # tokens to prefill, or
    sequences: int = 0  # to decode
    warm_up: int = 2  # steps before that


def gpu_free_bytes() -> int:
    return sum(gpu.free_bytes for gpu in probe_gpus())


def cache_warm_up(slots: float, top_k: int, cpu_share: float) -> int:
    """Steps that fill a layer's slots, given that most choices miss."""
    return math.ceil(slots / (0.75 * top_k * (1 - cpu_share)))


def main() -> None:
    path, load = sys.argv[1:]
    free = gpu_free_bytes()
    peer = Peer(path, load, on_gpu=free > 0)
    print("loaded", flush=True)
    trials = [Trial(**item | {"context": Context(**item["context"])}) for item in json.load(sys.stdin)]
    for context, group in itertools.groupby(trials, lambda trial: trial.context):
        peer.open(context)
        for trial in group:
            speed = peer.run(trial)
            result = {"load": load, "tokens_per_second": speed, "gpu_bytes": free - gpu_free_bytes()}
            print(json.dumps(asdict(trial) | result), flush=True)
        peer.close()


class Peer:
    def __init__(self, path: str, load: str, on_gpu: bool) -> None:
        import llama_cpp as llama

        self._llama: Any = llama
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = 999 if on_gpu else 0
        settings.load_mode = llama.LLAMA_LOAD_MODE_MMAP if load == "mapped" else llama.LLAMA_LOAD_MODE_NONE
        settings.no_host = load == "repacked"
        if on_gpu:
            library = ctypes.CDLL(str(Path(llama.__file__).with_name("lib") / "libggml-base.so"))
            library.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
            # Pairs of a pattern and a buffer type, up to a null one. This is what --cpu-moe does.
            pattern = ctypes.create_string_buffer(rb"_exps\.")
            overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), library.ggml_backend_cpu_buffer_type())
            settings.tensor_buft_overrides = ctypes.addressof(overrides)
        self._model = llama.llama_model_load_from_file(os.fsencode(path), settings)
        if not self._model:
            raise SystemExit(f"llama.cpp cannot load {path}")
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))

    def open(self, context: Context) -> None:
        llama = self._llama
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context.kv_tokens
        settings.n_ubatch, settings.op_offload = context.chunk_size, context.stream_experts
        settings.n_seq_max, settings.kv_unified = context.max_sequences, True
        settings.n_outputs_max = context.max_sequences  # or it keeps room for the logits of a whole chunk
        settings.moe_cache_size, settings.moe_cache_cpu_share = context.cache_bytes, context.cpu_share
        self._context = llama.llama_init_from_model(self._model, settings)
        if not self._context:
            raise SystemExit(f"llama.cpp refuses {context}")
        self._batch = llama.llama_batch_init(context.kv_tokens, 0, 1)

    def close(self) -> None:
        self._llama.llama_batch_free(self._batch)
        self._llama.llama_free(self._context)

    def run(self, trial: Trial) -> float:
        """Tokens a second."""
        self._llama.llama_set_n_threads(self._context, trial.threads, trial.threads)
        if trial.prompt:
            return trial.prompt / min(self._steps([trial.prompt], 1)[0] for _ in range(_PREFILL_RUNS))
        sizes = [1] * trial.sequences
        self._steps(sizes, trial.warm_up)
        steps = max(_DECODE_TOKENS // trial.sequences, _LEAST_STEPS)
        return trial.sequences / statistics.median(self._steps(sizes, steps))

    def _steps(self, sizes: Sequence[int], count: int) -> list[float]:
        """The seconds of each step, from an empty KV cache. A step gives sequence i `sizes[i]` random tokens."""
        llama, batch, times = self._llama, self._batch, []
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        places = [(sequence, offset) for sequence, size in enumerate(sizes) for offset in range(size)]
        batch.n_tokens = len(places)
        for step in range(count):
            for row, (sequence, offset) in enumerate(places):
                batch.token[row] = random.randrange(self._vocab_size)
                batch.pos[row] = step * sizes[sequence] + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset == sizes[sequence] - 1
            start = time.perf_counter()
            if status := llama.llama_decode(self._context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            llama.llama_synchronize(self._context)
            times.append(time.perf_counter() - start)
        return times


if __name__ == "__main__":
    main()
