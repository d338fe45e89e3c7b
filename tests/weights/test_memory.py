"""What loading costs in memory: the process's own, and the page cache's, which every process shares."""

import ctypes
import mmap
import os
import re
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ktray.errors import ModelError, PlanError
from ktray.experts.calls import call_layout
from ktray.experts.shard import ExpertShard, ShardPlan
from ktray.experts.slices import Expert
from ktray.models.model import Model
from ktray.planner.weights import WeightSizes
from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.pages import loading, read_in
from tests.weights.files import FP8_CONFIG
from tests.weights.sparse import matrix_entries, write_sparse_folder

LAYERS, HIDDEN, WIDTH = 24, 1024, 512
PARTS = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}


def cached_bytes(folder):
    """Of its weight files, in the page cache."""
    total = 0
    for path in folder.glob("*.safetensors"):
        mapped = np.memmap(path, mode="r")
        pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
        address, out = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, pages))
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(mapped.size), out) == 0
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


def anonymous_bytes():
    """What the process holds that is in no file on a disk."""
    return sum(
        int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", Path("/proc/self/status").read_text())
    )


def read_ahead_bytes(folder):
    """What the kernel may read beyond a request: two windows, doubled for sequential reads."""
    device = folder.stat().st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
    settings = [path for path in (block / "bdi/read_ahead_kb", block / "../bdi/read_ahead_kb") if path.exists()]
    return 4 * max(2 << 20, int(settings[0].read_text()) << 10 if settings else 8 << 20)


class Experts:
    """288 MiB of them."""

    def __init__(self, folder, dtype):
        self.folder, self._count, entries = folder, 8 if dtype == "F8_E4M3" else 4, {}
        for layer in range(LAYERS):
            for expert in range(self._count):
                for part, shape in PARTS.items():
                    entries |= matrix_entries(f"{layer:02}.{expert}.{part}", *shape, dtype)
        write_sparse_folder(folder, entries, 2, {})
        self.tensors = open_checkpoint(folder).tensors
        self.size = sum(expert.size for layer in range(LAYERS) for expert in self.layer(layer))
        self.forget()

    def forget(self):
        for path in self.folder.glob("*.safetensors"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_bytes(self.folder):
            pytest.skip("this file system keeps its files in memory")

    def layer(self, layer, tensors=None):
        tensors = tensors or self.tensors
        return [Expert(*(tensors[f"{layer:02}.{i}.{part}"] for part in PARTS)) for i in range(self._count)]

    def load(self, count, from_disk=False):
        """As a replica does, with a mapping for each shard. Returns the shards and the memory held after each step."""
        cpus, layout = (min(os.sched_getaffinity(0)),), call_layout("shard", 1, HIDDEN, 1)
        shards = [ExpertShard(ShardPlan(i, count, cpus, True, layout, 1 << 32, from_disk)) for i in range(count)]
        opened = [open_checkpoint(self.folder).tensors for _ in shards]
        self.forget()
        before, held = anonymous_bytes(), []
        for layer in range(LAYERS):
            for shard, tensors in zip(shards, opened, strict=True):
                shard.add_experts(layer, self.layer(layer, tensors))
                shard.finish_layer(layer)
            held.append(anonymous_bytes() - before + cached_bytes(self.folder))
            for shard, tensors in zip(shards, opened, strict=True):
                shard.drop_file_pages(self.layer(layer, tensors))
        return shards, [*held, anonymous_bytes() - before + cached_bytes(self.folder)]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3"])
def test_experts_are_held_once_during_loading_too(tmp_path, dtype, shards, record_property):
    experts = Experts(tmp_path, dtype)
    _shards, held = experts.load(shards)
    record_property("peak and end", (max(held) / experts.size, held[-1] / experts.size))
    assert held[-1] > 0.95 * experts.size
    assert max(held) < 1.1 * experts.size + read_ahead_bytes(tmp_path)


@pytest.mark.parametrize("shards", [1, 2])
def test_experts_from_disk_are_neither_read_nor_copied(tmp_path, shards):
    experts = Experts(tmp_path, "BF16")
    assert max(experts.load(shards, from_disk=True)[1]) < 0.03 * experts.size
    assert cached_bytes(tmp_path) == 0


def test_fp8_experts_cannot_stay_on_disk(tmp_path):
    with pytest.raises(PlanError, match="--experts-from-disk cannot run FP8"):
        Experts(tmp_path, "F8_E4M3").load(1, from_disk=True)


@pytest.mark.parametrize(
    ("dtype", "on_gpu", "kept"), [("BF16", False, True), ("BF16", True, False), ("F8_E4M3", False, False)]
)
def test_a_stage_keeps_only_the_pages_that_it_reads_in_place(tmp_path, dtype, on_gpu, kept):
    experts = Experts(tmp_path, dtype)
    weights = [weight for layer in range(LAYERS // 2) for expert in experts.layer(layer) for weight in expert]
    with loading(weights, on_gpu):
        assert cached_bytes(tmp_path) > 0.48 * experts.size
    assert cached_bytes(tmp_path) > 0.48 * experts.size if kept else cached_bytes(tmp_path) < 0.02 * experts.size


def test_neighbouring_weights_are_read_in_large_pieces(tmp_path):
    experts, process = Experts(tmp_path, "BF16"), psutil.Process()
    weights = [weight for layer in (3, 2) for expert in experts.layer(layer) for weight in expert]
    before = process.io_counters()
    read_in(weights)
    after = process.io_counters()
    assert after.read_chars - before.read_chars >= 24 << 20
    assert after.read_count - before.read_count < len(weights) / 2


def test_a_file_that_shrinks_is_an_error_and_no_crash(tmp_path):
    experts = Experts(tmp_path, "BF16")
    os.truncate(min(tmp_path.glob("*.safetensors")), 1 << 20)
    with pytest.raises(ModelError, match="has become shorter"):
        read_in(experts.layer(1)[0])


def write_deepseek_v3(folder):
    """As published: 690 GB in 163 files, with a layer for multi-token prediction."""
    config = {
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "first_k_dense_replace": 3, "hidden_size": 7168,
        "vocab_size": 129280, "max_position_embeddings": 163840, "intermediate_size": 18432, "num_attention_heads": 128,
        "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048,
        "n_group": 8, "topk_group": 4, "rope_theta": 10000, "num_nextn_predict_layers": 1,
        "quantization_config": FP8_CONFIG,
    }  # fmt: skip
    attention = {"q_a_proj": (1536, 7168), "q_b_proj": (24576, 1536), "kv_a_proj_with_mqa": (576, 7168)}
    attention |= {"kv_b_proj": (32768, 512), "o_proj": (7168, 16384)}
    norms = {"input_": 7168, "post_attention_": 7168, "self_attn.q_a_": 1536, "self_attn.kv_a_": 512}
    entries = {name: ("BF16", [129280, 7168]) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    entries["model.norm.weight"] = "BF16", [7168]
    for layer in range(62):
        prefix, matrices = f"model.layers.{layer}.", {f"self_attn.{name}": shape for name, shape in attention.items()}
        entries |= {f"{prefix}{name}layernorm.weight": ("BF16", [size]) for name, size in norms.items()}
        mlps, width = ["mlp"], 18432
        if layer >= 3:
            mlps, width = ["mlp.shared_experts", *(f"mlp.experts.{i}" for i in range(256))], 2048
            entries[f"{prefix}mlp.gate.weight"] = "BF16", [256, 7168]
            entries[f"{prefix}mlp.gate.e_score_correction_bias"] = "F32", [256]
        for mlp in mlps:
            matrices |= {f"{mlp}.{part}_proj": (7168, width) if part == "down" else (width, 7168) for part in PARTS}
        for name, shape in matrices.items():
            entries |= matrix_entries(f"{prefix}{name}.weight", *shape, "F8_E4M3")
    return write_sparse_folder(folder, entries, 163, config)


@pytest.mark.slow
def test_deepseek_v3_is_sized_from_its_headers_alone(tmp_path, record_property):
    write_deepseek_v3(tmp_path)
    start = time.process_time()
    model = Model(tmp_path)
    sizes = WeightSizes.of(model)
    record_property("seconds", seconds := time.process_time() - start)
    assert len(model.checkpoint.tensors) > 90_000
    assert sum(sizes.experts) == 58 * 256 * 3 * 2048 * 7168 * 132 // 128
    assert [m.rss for m in psutil.Process().memory_maps() if Path(m.path).parent == tmp_path] == [0] * 163
    assert seconds < 5
