"""FP8 safetensors, against torch's own E4M3."""

import numpy as np
import pytest
import torch

from ktray.errors import ModelError, PlanError
from ktray.models.model import Model
from ktray.planner.hardware import probe_hardware
from ktray.planner.planner import make_plan
from ktray.settings import Settings
from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.quant import FP8
from ktray.weights.weight import Weight
from tests.models.edits import stored_tensors
from tests.support import convert
from tests.support.devices import CPU_AND_GPU
from tests.support.oracle import logit_error, random_tokens, tolerance
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model
from tests.weights.files import FP8_CONFIG, compressed_tensors, quantise_fp8, write_folder


def stored(folder, codes, scales):
    return open_checkpoint(write_folder(folder, {"w": codes, "w_scale_inv": scales})).tensors["w"]


def random_fp8(folder, shape, scale_type=torch.float32, strategy="block"):
    codes, scales, values = quantise_fp8(np.random.default_rng(0).standard_normal(shape), scale_type, strategy)
    return stored(folder, codes, scales), values


def test_every_code_is_kept_and_followed_by_its_scale(tmp_path):
    codes = torch.arange(256, dtype=torch.uint8).reshape(1, 256).view(torch.float8_e4m3fn)
    weight = stored(tmp_path, codes, torch.tensor([[0.5, 3.0]]))
    assert (weight.type, weight.shape, weight.nbytes) == (FP8, (1, 256), 264)
    halves = bytes(range(128)) + np.float32(0.5).tobytes(), bytes(range(128, 256)) + np.float32(3).tobytes()
    assert weight.data.tobytes() == b"".join(halves)
    np.testing.assert_array_equal(weight.to_floats(), codes.float().numpy() * np.repeat([0.5, 3.0], 128))


@pytest.mark.parametrize("strategy", ["block", "group", "channel", "tensor"])
@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float16])
def test_slices_keep_their_scales_before_and_after_loading(tmp_path, scale_type, strategy):
    lazy, values = random_fp8(tmp_path, (576, 384), scale_type, strategy)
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


@pytest.mark.parametrize("scales", [torch.tensor(0.5), torch.tensor([0.5, 4.0])], ids=["scalar", "vector"])
def test_scales_may_lack_their_last_dimensions(tmp_path, scales):
    weight = stored(tmp_path, torch.ones(2, 256).to(torch.float8_e4m3fn), scales)
    np.testing.assert_array_equal(weight.to_floats(), scales.reshape(-1, 1).expand(2, 256))


@pytest.mark.parametrize("strategy", ["block", "channel", "tensor"])
def test_stacked_experts_each_have_their_own_scales(tmp_path, strategy):
    weight, values = random_fp8(tmp_path, (3, 192, 256), strategy=strategy)
    np.testing.assert_array_equal(weight[2][96:].to_floats(), values[2, 96:])


@pytest.mark.parametrize(
    ("shape", "scales", "cause"),
    [
        ((192, 256), torch.ones(1, 2), r"has shape \(192, 256\) and scales of shape \(1, 2\); ktray needs"),
        ((128,), torch.ones(1), r"is FP8 with shape \(128,\); ktray reads only matrices"),
        ((128, 128), torch.ones(1, 1, dtype=torch.uint8), "is FP8, but there is no w_scale_inv or w_scale in F32"),
    ],
)
def test_scales_that_do_not_fit(tmp_path, shape, scales, cause):
    with pytest.raises(ModelError, match=f"tensor w {cause}"):
        stored(tmp_path, torch.zeros(shape, dtype=torch.float8_e4m3fn), scales)


def quantised(folder, family, quantization, strategy, suffix, scale_type):
    """The folder, some tokens, and their logits from `transformers` with the values that the codes stand for."""
    original, tensors, values = tiny_model(family, "safetensors"), {}, {}
    for name, tensor in stored_tensors(original).items():
        tensors[name], values[name] = tensor, tensor.float().numpy()
        if "_proj" in name and name.endswith("weight"):
            tensors[name], tensors[name + suffix], values[name] = quantise_fp8(tensor, scale_type, strategy)
            if strategy == "tensor":
                tensors[name.replace("weight", "input_scale")] = torch.ones(1)
    tokens = random_tokens(original, 40)
    logits = convert.transformers_logits(convert.transformers_model(original.config, values), tokens)
    return write_folder(folder, tensors, original.config | {"quantization_config": quantization}), tokens, logits


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return quantised(tmp_path_factory.mktemp("fp8"), "deepseek_v3", FP8_CONFIG, "block", "_scale_inv", torch.float32)


def test_the_plan_refuses_to_leave_them_on_disk(deepseek):
    settings = Settings(model=str(deepseek[0]), experts_from_disk=True, device="cpu")
    with pytest.raises(PlanError, match="--experts-from-disk cannot run FP8"):
        make_plan(settings, Model(deepseek[0]), probe_hardware())


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("shards", [1, 3])
def test_logits_match_transformers(deepseek, shards, device, record_property):
    error = error_of(*deepseek, device, shards)
    record_property("error", error)
    assert error < tolerance(device, "safetensors")


@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize(("strategy", "shards"), [("channel", 2), ("tensor", 1), ("block", 1)])
def test_compressed_tensors_match_transformers_though_a_layer_is_not_whole_blocks(strategy, shards, device, tmp_path):
    assert tiny_model("glm_air", "safetensors").config["intermediate_size"] % 128  # as in the real GLM-4.5-Air
    model = quantised(tmp_path, "glm_air", compressed_tensors(strategy), strategy, "_scale", torch.bfloat16)
    assert error_of(*model, device, shards) < tolerance(device, "safetensors")


def test_another_matrix_that_is_not_whole_blocks_is_refused(tmp_path):
    original = tiny_model("llama", "safetensors")
    codes, scales, _ = quantise_fp8(np.ones((original.vocab_size, 192)), strategy="channel")
    tensors = {"model.embed_tokens.weight": codes, "model.embed_tokens.weight_scale": scales}
    write_folder(tmp_path, tensors, original.config | {"hidden_size": 192})
    with pytest.raises(ModelError, match="has 192 columns; as FP8 ktray needs a multiple of 128"):
        Model(tmp_path).embedding()


def error_of(folder, tokens, expected, device, shards):
    with Pipeline(folder, device, shards, chunk_size=32, max_batch_size=1) as pipeline:
        return logit_error(*pipeline.logits([tokens], prefill=32), expected)
