import errno
import math
import mmap
import os
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

from ktray.cli.bench import synthetic
from ktray.cli.bench.blocks import BLOCK_TYPES, random_blocks
from ktray.cli.bench.shapes import SHAPES
from ktray.cli.bench.synthetic import write_synthetic
from ktray.errors import KtrayError
from ktray.ops.routing import Routing
from ktray.weights.quant import F32
from tests.support.llama import llama_logits
from tests.support.pipeline import Pipeline
from tests.support.sparse import qwen3_moe


@pytest.fixture
def path(tmp_path):
    """Removed at once: pytest keeps old temporary folders, and these files are large."""
    yield tmp_path / "model.gguf"
    shutil.rmtree(tmp_path)


@pytest.fixture
def narrow(monkeypatch):
    """The name of a shape with Qwen's layers and tensor names, and next to no weights."""

    def shape(layers):
        real = SHAPES["qwen3-30b"](layers)
        layer = {name: (*(3 for _ in sizes[1:]), 256) for name, sizes in real.layers[0].items()}
        return replace(real, vocab_size=40_000, hidden=256, layers=[layer] * len(real.layers))

    monkeypatch.setitem(SHAPES, "narrow", shape)
    return "narrow"


def read(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def floats(tensor, rows=slice(None)):
    return gguf.dequantize(tensor.data[rows], tensor.tensor_type)


@pytest.mark.parametrize("type", [F32, *BLOCK_TYPES.values()], ids=lambda type: type.name)
@pytest.mark.parametrize("deviation", [0.01, 64])
def test_random_blocks_have_mean_zero_and_the_deviation_asked_for(type, deviation):
    blocks = random_blocks(type, 2**21 // type.block_size, deviation, np.random.default_rng(0))

    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType(type.id))

    assert values.std() == pytest.approx(deviation, rel=0.01)
    assert abs(values.mean()) < 0.003 * deviation


@pytest.mark.parametrize(("shape", "billions"), [("qwen3-30b", 30.53), ("deepseek-v3", 671.03)])
def test_shapes_have_the_published_number_of_weights(shape, billions):
    assert round(sum(map(math.prod, SHAPES[shape](None).tensors().values())) / 1e9, 2) == billions


@pytest.mark.parametrize(("layers", "dense"), [(None, 3), (7, 1), (2, 1), (1, 0)])
def test_a_shortened_deepseek_is_mostly_experts(layers, dense):
    shape = SHAPES["deepseek-v3"](layers)

    assert shape.settings["leading_dense_block_count"] == dense
    assert ["ffn_gate.weight" in layer for layer in shape.layers] == [i < dense for i in range(layers or 61)]


def test_types_are_those_of_q4_k_m(path, narrow):
    write_synthetic(path, narrow)

    types = {name.removesuffix(".weight"): tensor.tensor_type.name for name, tensor in read(path).items()}

    favoured = [*range(6), *range(8, 42, 3), *range(42, 48)]
    six_bits = {"output"} | {f"blk.{i}.{name}" for i in favoured for name in ("attn_v", "ffn_down_exps")}
    exact = {name for name in types if name.endswith(("norm", "ffn_gate_inp"))}
    assert types == dict.fromkeys(types, "Q4_K") | dict.fromkeys(six_bits, "Q6_K") | dict.fromkeys(exact, "F32")


def test_only_routed_experts_take_the_type_asked_for(path, narrow):
    write_synthetic(path, narrow, 2, "iq1_s")

    for name, tensor in read(path).items():
        assert (tensor.tensor_type.name == "IQ1_S") == ("_exps" in name)


def test_every_tensor_lands_where_the_header_says(path, narrow):
    write_synthetic(path, narrow, 3)

    for name, tensor in read(path).items():
        values = floats(tensor)
        if "norm" in name:
            assert (values == 1).all()
        else:
            expected = 64 if name == "token_embd.weight" else 0.01
            np.testing.assert_allclose(values.std(axis=-1), expected, rtol=0.25, err_msg=name)
    assert os.listdir(path.parent) == [path.name]


def test_an_existing_file_is_kept(path, narrow):
    path.write_text("precious")

    with pytest.raises(KtrayError, match="exists"):
        write_synthetic(path, narrow)

    assert path.read_text() == "precious"


def test_a_model_too_large_for_the_disk_is_refused_before_writing(path, monkeypatch):
    usage = shutil.disk_usage(path.parent)._replace(free=2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    with pytest.raises(KtrayError, match=r"needs 17\.3 GiB, its folder has 1\.0 GiB free"):
        write_synthetic(path, "qwen3-30b")

    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), KtrayError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_on_the_way_leaves_nothing(path, narrow, monkeypatch, failure, raised):
    def fail(*_, **__):
        raise failure

    monkeypatch.setattr(mmap, "mmap", fail)

    with pytest.raises(raised):
        write_synthetic(path, narrow)

    assert not os.listdir(path.parent)


def test_a_missing_folder_is_named(path):
    with pytest.raises(KtrayError, match=r"cannot write .*nowhere.*: No such file"):
        write_synthetic(path.parent / "nowhere" / path.name, "qwen3-30b", 1)


def test_an_unknown_shape_lists_the_known_ones(path):
    with pytest.raises(KtrayError, match="qwen3-30b or deepseek-v3"):
        write_synthetic(path, "qwen")


def test_an_unknown_type_lists_the_known_ones(path):
    with pytest.raises(KtrayError, match="'Q1'; choose IQ1_S, Q2_K"):
        write_synthetic(path, "qwen3-30b", 1, "Q1")


@pytest.mark.slow
@pytest.mark.parametrize("expert_type", ["IQ1_S", "Q2_K"])
def test_llama_cpp_and_ktray_agree_about_low_bit_experts(path, monkeypatch, expert_type):
    monkeypatch.setitem(SHAPES, "thin", lambda layers: replace(qwen3_moe(layers, 256, 2, 1, 16, 256), vocab_size=512))
    monkeypatch.setattr(synthetic, "_EMBEDDING_DEVIATION", 0.001)  # so that the experts matter
    write_synthetic(path, "thin", 1, expert_type)

    with Pipeline(path) as pipeline:
        (ours,) = pipeline.logits([[1, 2, 3, 4]])

    assert (ours - llama_logits(path, [1, 2, 3, 4])).std() < 0.05 * ours.std()


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "experts"), [("qwen3-30b", 128), ("deepseek-v3", 256)])
def test_llama_cpp_runs_the_file_and_routing_follows_the_token(path, shape, experts):
    write_synthetic(path, shape, 2)
    tensors = read(path)
    tokens = np.random.default_rng(0).integers(len(tensors["token_embd.weight"].data), size=2048)
    embedded = floats(tensors["token_embd.weight"], tokens)
    embedded /= embedded.std(axis=1, keepdims=True)

    logits = llama_logits(path, tokens[:4])[:, :2000]

    # If two layers move the residual by under 2%, then 61 move it by about a tenth.
    direct = embedded[:4] @ floats(tensors["output.weight"], slice(2000)).T
    assert 0.3 < logits.std() < 1
    assert (logits - direct).std() < 0.02 * logits.std()
    choices = (embedded @ floats(tensors["blk.1.ffn_gate_inp.weight"]).T).argsort()[:, -8:]
    read_by_eight = np.mean([len(set(batch)) for batch in choices.reshape(-1, 64)])
    assert read_by_eight == pytest.approx(Routing(experts, 8).distinct_experts(8), rel=0.02)
