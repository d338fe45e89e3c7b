"""What a path selects."""

import os
import resource
from pathlib import Path

import numpy as np
import pytest

from ktray.errors import ModelError
from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.file_names import gguf_models, quant_name
from ktray.weights.gguf_file import read_gguf_metadata
from ktray.weights.locate import is_hub_id, locate_model, unambiguous
from ktray.weights.pages import loading
from tests.support.pipeline import Pipeline
from tests.support.tiny import tiny_model
from tests.weights.files import numbered_tensors, split_gguf, write_folder, write_gguf


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_shard_or_its_folder_selects_the_whole_set(tmp_path, small_first_shard):
    shards = write_gguf(tmp_path / "Q8_0/m-Q8_0.gguf", split_max_tensors=2, small_first_shard=small_first_shard)
    for other in ("mmproj-F16.gguf", "Q8_0/m.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "Q8_0/._m.gguf", "config.json"):
        (tmp_path / other).touch()
    for path in (*shards, tmp_path / "Q8_0", tmp_path):
        assert locate_model(str(path)) == locate_model(str(path), weights=False) == shards[0]
    for shard in shards:
        checkpoint = open_checkpoint(shard)
        assert checkpoint.metadata["general.name"] == read_gguf_metadata(shard)["general.name"] == "small"
        np.testing.assert_equal({name: w.to_floats() for name, w in checkpoint.tensors.items()}, numbered_tensors())


@pytest.mark.parametrize(
    "companion", ["mtp-m-Q8_0.gguf", "MTP/m-Q8_0.gguf", "dflash-m-F16.gguf", "eagle3-m.gguf", "mmproj/m-F16.gguf"]
)
def test_a_draft_or_a_projector_beside_the_model_is_passed_over(tmp_path, companion):
    folder = tmp_path / "mtp"
    (model,) = write_gguf(folder / "m-MTP-Q8_0.gguf")
    write_gguf(folder / companion)
    assert locate_model(str(folder)) == model


def test_a_model_may_have_more_shards_than_a_process_may_have_open_files(tmp_path):
    tensors, limits = numbered_tensors(1100), resource.getrlimit(resource.RLIMIT_NOFILE)
    for index, (name, values) in enumerate(tensors.items()):
        shard = {"split.no": index, "split.count": 1100, "split.tensors.count": 1100}
        write_gguf(tmp_path / f"m-{index + 1:05}-of-01100.gguf", {name: values}, numbers=shard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 1024, limits[1]))
    try:
        weights = dict(open_checkpoint(locate_model(str(tmp_path))).tensors)
        with loading(weights.values(), copies_all=True):
            np.testing.assert_equal({name: weight.to_floats() for name, weight in weights.items()}, tensors)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_file_stays_mapped_exactly_as_long_as_a_view_of_it_lives(tmp_path):
    (path,) = write_gguf(tmp_path / "m.gguf")
    view = open_checkpoint(path).tensors["t3"][1:]
    assert str(path) in Path("/proc/self/maps").read_text()
    assert not view.data.flags.writeable
    assert (view.to_floats() == 3).all()
    del view
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_split_model_gives_the_logits_of_the_whole_file(tmp_path):
    whole = tiny_model("deepseek_v3", "gguf-quant").path
    shards = split_gguf(whole, tmp_path / "m.gguf", split_max_tensors=13, small_first_shard=True)
    with Pipeline(whole) as one, Pipeline(locate_model(str(shards[2]))) as many:
        np.testing.assert_array_equal(many.logits([[5, 6, 7]]), one.logits([[5, 6, 7]]))


def test_a_safetensors_shard_selects_its_folder(tmp_path):
    folder = write_folder(tmp_path / "m", numbered_tensors())
    assert locate_model(str(max(folder.glob("*.safetensors")))) == locate_model(str(tmp_path)) == folder
    (folder / "other.gguf").touch()
    assert locate_model(str(unambiguous(folder))) == folder


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([], "holds no safetensors or GGUF model"),
        (["mmproj-F16.gguf"], "holds no safetensors or GGUF model"),
        (["a.gguf", "b-00002-of-00002.gguf"], "holds 2 models; .*: a.gguf, b-00001-of-00002.gguf"),
        (["a-00001-of-00002.gguf", "a-00002-of-00003.gguf"], "holds 2 models"),
        (["a.gguf", "Q2_K/a.gguf", "Q8_0/a.gguf"], "holds 3 models; .*: a.gguf, Q2_K/a.gguf, Q8_0/a.gguf"),
        (["a.gguf", "model.safetensors"], "holds 2 models; .*: a.gguf, model.safetensors"),
        (["a.gguf.part1of2", "a.gguf.part2of2"], "is a piece of a file; join the pieces"),
        (["config.json", "pytorch_model.bin"], "is a PyTorch pickle"),
    ],
)
def test_a_folder_that_holds_no_single_model(tmp_path, files, cause):
    for file in files:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    with pytest.raises(ModelError, match=cause):
        locate_model(str(tmp_path))


def test_a_folder_without_weights_serves_for_its_tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").touch()
    assert locate_model(str(tmp_path), weights=False) == tmp_path
    assert locate_model(str(tmp_path / "tokenizer.json"), weights=False) == tmp_path / "tokenizer.json"


@pytest.mark.parametrize("model", ["/absent/folder", "models/absent.gguf", "~nobody-at-all/a/b", "/" + "x" * 300])
def test_a_path_that_does_not_exist_is_no_hub_id(model):
    assert not is_hub_id(model)
    with pytest.raises(ModelError, match="does not exist"):
        locate_model(model)


@pytest.mark.parametrize(
    ("path", "quant"),
    [
        ("DeepSeek-R1-UD-IQ1_S/DeepSeek-R1-UD-IQ1_S-00001-of-00003.gguf", "UD-IQ1_S"),
        ("Qwen3-30B-A3B-UD-Q4_K_XL.gguf", "UD-Q4_K_XL"),
        ("mixtral-8x7b-instruct-v0.1.Q4_K_M.gguf", "Q4_K_M"),
        ("GLM-4.5-Air.i1-IQ2_XXS.gguf", "IQ2_XXS"),
        ("qwen2-57b-a14b-instruct-q5_0-00001-of-00002.gguf", "Q5_0"),
        ("Kimi-K2-BF16-Q8_0.gguf", "Q8_0"),
        ("GLM-4.6-MXFP4_MOE.gguf", "MXFP4_MOE"),
        ("model-IQ4_XS-imatrix.gguf", "IQ4_XS"),
        ("BF16/model-00001-of-00030.gguf", "BF16"),
        ("model.gguf", ""),
    ],
)
def test_published_names_give_their_quant(path, quant):
    assert quant_name(Path(path)) == quant
    assert gguf_models([Path(path), Path("model-BF16-imatrix.gguf")]) == [Path(path)]
