"""Block-scaled FP8 safetensors, against torch's own E4M3."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

from ktray.errors import ModelError, PlanError
from ktray.models.model import Model
from ktray.planner.hardware import probe_hardware
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.quant import FP8
from ktray.weights.weight import Weight
from tests.support import convert
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model
from tests.weights.files import FP8_CONFIG, quantise_fp8, write_folder


def stored(folder, codes, scales):
    return open_checkpoint(write_folder(folder, {"w": codes, "w_scale_inv": scales})).tensors["w"]


def random_fp8(folder, shape, scale_type=torch.float32):
    codes, scales, values = quantise_fp8(np.random.default_rng(0).standard_normal(shape), scale_type)
    return stored(folder, codes, scales), values


def test_every_code_is_kept_and_followed_by_its_scale(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).reshape(1, 256).view(torch.float8_e4m3fn)
    weight = stored(tmp_path, codes, torch.tensor([[0.5, 3.0]]))
    assert (weight.type, weight.shape, weight.nbytes) == (FP8, (1, 256), 264)
    halves = bytes(range(128)) + np.float32(0.5).tobytes(), bytes(range(128, 256)) + np.float32(3).tobytes()
    assert weight.data.tobytes() == b"".join(halves)
    np.testing.assert_array_equal(weight.to_floats(), codes.float().numpy() * np.repeat([0.5, 3.0], 128))


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
def test_slices_keep_their_scales_before_and_after_loading(tmp_path, scale_type):
    lazy, values = random_fp8(tmp_path, (576, 384), scale_type)
    for weight in (lazy, Weight(FP8, lazy.data)):
        for part, expected in (
            (weight, values),
            (weight[100:570], values[100:570]),
            (weight[100:570].columns(128, 384)[20:].columns(128, 256), values[120:570, 256:]),
            (weight.split_rows(3)[:, 64:], values.reshape(3, 192, 384)[:, 64:]),
            (weight.split_rows(3)[2], values[384:]),
            (weight[128:128], values[:0]),
            (weight.columns(128, 128), values[:, :0]),
        ):
            assert (part.shape, part.nbytes) == (expected.shape, expected.size // 128 * 132)
            np.testing.assert_array_equal(part.to_floats(), expected)
            np.testing.assert_array_equal(part.copy_to(np.empty(part.nbytes, np.uint8)).to_floats(), expected)


def test_stacked_experts_each_have_their_own_scales(tmp_path):
    weight, values = random_fp8(tmp_path, (3, 192, 256))
    np.testing.assert_array_equal(weight[2][96:].to_floats(), values[2, 96:])


@pytest.mark.parametrize(
    ("shape", "scales", "cause"),
    [
        ((192, 256), torch.ones(1, 2), r"has scales of shape \(1, 2\), .* makes \(2, 2\)"),
        ((128, 192), torch.ones(1, 2), r"is FP8 with shape \(128, 192\); .* a multiple of 128 columns"),
        ((128, 128), torch.ones(1, 1, dtype=torch.uint8), "is FP8, but there is no w_scale_inv in F32"),
    ],
)
def test_scales_that_do_not_fit(tmp_path, shape, scales, cause):
    with pytest.raises(ModelError, match=f"tensor w {cause}"):
        stored(tmp_path, torch.zeros(shape, dtype=torch.float8_e4m3fn), scales)


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """Quantised as DeepSeek-V3 is, and `transformers` with the values that the codes stand for."""
    original, tensors, values = tiny_model("deepseek_v3", "safetensors"), {}, {}
    for file in original.path.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(file).items():
            tensors[name], values[name] = tensor, tensor.float().numpy()
            if "_proj" in name:
                tensors[name], tensors[f"{name}_scale_inv"], values[name] = quantise_fp8(tensor)
    config = json.loads((original.path / "config.json").read_text()) | {"quantization_config": FP8_CONFIG}
    tokens = random_tokens(original, 40)
    logits = convert.transformers_logits(convert.transformers_model(original.config, values), tokens)
    return write_folder(tmp_path_factory.mktemp("fp8"), tensors, config), tokens, logits


def test_the_plan_refuses_to_leave_them_on_disk(deepseek):
    settings = Settings(model=str(deepseek[0]), experts_from_disk=True, device="cpu")
    with pytest.raises(PlanError, match="--experts-from-disk cannot run FP8"):
        make_plan(settings, Model(deepseek[0]), probe_hardware())


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shards", [1, 3])
def test_logits_match_transformers(deepseek, shards, device, record_property):
    folder, tokens, expected = deepseek
    with Pipeline(folder, device, shards, chunk_size=32, max_batch_size=1) as pipeline:
        error = logit_error(*pipeline.logits([tokens], prefill=32), expected)
    record_property("error", error)
    assert error < tolerance(device, "safetensors")
