import shutil

import pytest
import safetensors.torch

from ktray.errors import PlanError
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model


def test_keys_with_qwen2s_large_biases_are_kept_out_of_fp8(tmp_path):
    path = shutil.copytree(tiny_model("qwen2_dense", "safetensors").path, tmp_path / "model")
    with Pipeline(path, kv_dtype="fp8") as pipeline:
        assert pipeline.plan.attention.fp8

    tensors = safetensors.torch.load((path / "model.safetensors").read_bytes())
    tensors["model.layers.1.self_attn.k_proj.bias"][31] = 170
    tensors["model.layers.1.self_attn.q_proj.bias"][31] = 50
    safetensors.torch.save_file(tensors, path / "model.safetensors")
    with pytest.raises(PlanError, match=r"layer 1 have a bias of up to 170.*use --kv-dtype float16"):
        Pipeline(path, kv_dtype="fp8")
    with Pipeline(path) as pipeline:
        assert not pipeline.plan.attention.fp8
