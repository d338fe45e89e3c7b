"""A bad file is refused from its header, by a message that names the file and the cause."""

import json
import os
import random
import shutil
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from ktray.errors import ModelError
from ktray.weights.checkpoint import open_checkpoint
from tests.weights.files import FP8_CONFIG, compressed_tensors, numbered_tensors, quantise_fp8, write_folder, write_gguf

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.fixture
def shards(tmp_path):
    return write_gguf(tmp_path / "m.gguf", split_max_tensors=2)


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model", numbered_tensors())


def refused(path, cause):
    with pytest.raises(ModelError, match=cause):
        dict(open_checkpoint(path).tensors)


def string(text):
    return struct.pack("<Q", len(text)) + text


def header(tensors, keys):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


@pytest.mark.parametrize("name", ["m-00002-of-00003.gguf", f"model/{SHARD}", f"model/{INDEX}", "model/config.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "is a Git LFS pointer"),
        (b"\n<!DOCTYPE html>\n<html><title>429</title></html>", "is a web page"),
        (b"", "is empty"),
        (bytes(5000), "begins with zeros"),
        (b"Entry not found", "is not (a GGUF file|a safetensors file|valid JSON)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_failed_download_leaves(tmp_path, shards, folder, name, content, cause):
    (tmp_path / name).write_bytes(content)
    refused(shards[0] if name.endswith(".gguf") else folder, f"{name} {cause}")


def test_a_missing_shard(shards, folder):
    shards[0].unlink()
    refused(shards[1], r"m-00001-of-00003.gguf is missing \(1 of the 3 shards")
    (folder / SHARD).unlink()
    refused(folder, rf"{SHARD} is missing \(1 of the 2 shards")
    (folder / INDEX).unlink()
    refused(folder, f"has neither model.safetensors nor {INDEX}")


def test_a_shard_cut_at_any_length(shards, folder):
    for model, file in ((shards[0], shards[2]), (folder, folder / SHARD)):
        for length in range(file.stat().st_size - 1, 8, -1):
            os.truncate(file, length)
            refused(model, f"{file.name} is truncated")


@pytest.mark.parametrize(
    ("tensors", "per_shard", "cause"),
    [
        (numbered_tensors(5), 2, "shards of different models: split.tensors.count is 5 in one and 6 in the other"),
        (numbered_tensors(6), 3, "is shard 2 of 2 by its header, not 2 of 3"),
        (dict(sorted(numbered_tensors(6).items(), key=lambda item: item[0] < "t2")), 2, "tensor t4 is in both"),
    ],
)
def test_a_shard_of_another_model(tmp_path, shards, tensors, per_shard, cause):
    write_gguf(tmp_path / "other/m.gguf", tensors, split_max_tensors=per_shard)[1].replace(shards[1])
    refused(shards[0], cause)


def test_shards_that_do_not_add_up(tmp_path, shards):
    other = write_gguf(tmp_path / "other/m.gguf", split_max_tensors=5, small_first_shard=True)
    other[2].replace(shards[2])
    refused(shards[0], "announces 6 tensors, but its 3 shards hold 5")


def test_a_renamed_shard(tmp_path, shards):
    refused(shards[1].rename(tmp_path / "m.gguf"), "is shard 2 of 3.* ends in -00002-of-00003.gguf")


def test_a_big_endian_gguf(tmp_path):
    refused(*write_gguf(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG), "is a big-endian GGUF")


def test_a_gguf_that_is_no_model(tmp_path):
    (tmp_path / "m.gguf").write_bytes(header(0, 1) + string(b"general.type") + b"\x08\0\0\0" + string(b"mmproj"))
    refused(tmp_path / "m.gguf", "is a vision projector")


def test_an_unknown_type_matters_only_when_its_tensor_is_used(tmp_path):
    tensors = numbered_tensors(1) | {"odd": np.zeros((2, 54), np.uint8)}
    (file,) = write_gguf(tmp_path / "m.gguf", tensors, types={"odd": gguf.GGMLQuantizationType.TQ1_0})
    for path, kind in ((file, "TQ1_0"), (write_folder(tmp_path / "model", tensors), "U8")):
        assert open_checkpoint(path).tensors["t0"].shape == (2, 32)
        with pytest.raises(ModelError, match=f"tensor odd has type {kind}.*; .*ktray reads .*BF16"):
            open_checkpoint(path).tensors.get("odd")


def test_a_tensor_listed_twice(tmp_path, folder):
    (file,) = write_gguf(tmp_path / "m.gguf")
    file.write_bytes(file.read_bytes().replace(b"t3", b"t1"))
    refused(file, "lists tensor t1 twice")
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes().replace(b"t3", b"t1"))
    refused(folder, "lists t1 twice")
    shutil.copy(min(folder.glob("*.safetensors")), folder / SHARD)
    refused(folder, "tensor t0 is in both")


@pytest.mark.parametrize(
    ("number", "described"),
    [
        (40, "NVFP4, from llama.cpp"),
        (43, "F8_E4M3, from llama.cpp"),
        (31, "Q4_0_4_4, from old versions of llama.cpp"),
        (141, "IQ6_K, from ik_llama.cpp"),
        (158, "IQ1_KT, from ik_llama.cpp"),
        (223, "IQ4_XS_R8, from ik_llama.cpp"),
        (338, "IQ3_K_R4, from ik_llama.cpp"),
        (900, "number 900, which is from a fork"),
    ],
)
def test_a_type_that_ktray_lacks_is_named_with_its_origin(tmp_path, number, described):
    (tmp_path / "m.gguf").write_bytes(header(1, 0) + string(b"t") + struct.pack("<IQIQ", 1, 256, number, 0))
    refused(tmp_path / "m.gguf", f"tensor t has type {described}.*; ktray reads F32")


def test_a_draft_for_multi_token_prediction_is_no_model(tmp_path):
    tensors = dict.fromkeys(("token_embd.weight", "blk.46.nextn.eh_proj.weight"), np.ones((2, 32), np.float32))
    refused(write_gguf(tmp_path / "m.gguf", tensors)[0], r"is a draft for multi-token prediction \(MTP\), not a model")


ARRAY = header(0, 1) + string(b"k") + struct.pack("<I", 9)
TENSOR = header(1, 0) + string(b"t")


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (header(2**63, 0), "claims 9,223,372,036,854,775,808 tensors"),
        (header(0, 10**7), "claims 10,000,000 keys"),
        (header(0, 1) + struct.pack("<Q", 10**9), "claims 1,000,000,000 bytes for a name"),
        (header(0, 1) + string(b"k") + struct.pack("<IQ", 8, 10**9), "claims to be 1,000,000,045 bytes long"),
        (ARRAY + struct.pack("<IQ", 8, 10**8), "claims 100,000,000 strings for k"),
        (ARRAY + struct.pack("<IQ", 0, 10**9), "claims 1,000,000,000 numbers for k"),
        (ARRAY + struct.pack("<IQ", 9, 1) * 5000, "has nested arrays for k"),
        (TENSOR + struct.pack("<I", 10**8), "claims 100,000,000 dimensions for tensor t"),
        (TENSOR + struct.pack("<IQQIQ", 2, 2**63, 2**63, 0, 0), "tensor t ends at byte"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_absurd_counts_in_a_large_gguf_cost_no_memory(tmp_path, start, cause):
    (tmp_path / "m.gguf").write_bytes(start)
    os.truncate(tmp_path / "m.gguf", 4 << 30)
    tracemalloc.start()
    try:
        refused(tmp_path / "m.gguf", cause)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def entry(shape, offsets):
    return string(json.dumps({"t1": {"dtype": "F32", "shape": shape, "data_offsets": offsets}}).encode())


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (struct.pack("<Q", 10**9) + b"{", "claims a header of 1,000,000,000 bytes"),
        (string(b'{"a":' + b"[" * 100000), "damaged safetensors header"),
        (entry([2, 32], [0, 128]), r"of shape \(2, 32\) needs 256 bytes, but lies from 0 to 128"),
        (entry([2], [-8, 0]), "lies from -8 to 0"),
        (entry([10**12, "x"], [0, 8]), "damaged safetensors header"),
        (entry([0, 10**30], [0, 0]), "damaged safetensors header"),
        (entry([-1, -2], [0, 8]), "damaged safetensors header"),
        (entry([2], [0, 8]), f"{SHARD}: tensor t3 is not there, though {INDEX} says so"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_safetensors_header(folder, start, cause):
    (folder / SHARD).write_bytes(start)
    os.truncate(folder / SHARD, 4 << 30)
    refused(folder, cause)


def test_a_damaged_safetensors_header_is_a_model_error_or_harmless(tmp_path):
    codes, scales, _ = quantise_fp8(np.ones((2, 128)))
    folder = write_folder(tmp_path, numbered_tensors(1) | {"w": codes, "w_scale_inv": scales}, shards=1)
    (file,) = folder.glob("*.safetensors")
    rng, whole, refusals = random.Random(0), file.read_bytes(), 0
    for _ in range(500):
        at = rng.randrange(8 + whole[0])
        file.write_bytes(whole[:at] + bytes([rng.choice(b'0123456789-.e,"[]{} ')]) + whole[at + 1 :])
        try:
            assert all(weight.data.size == weight.nbytes for weight in open_checkpoint(folder).tensors.values())
        except ModelError:
            refusals += 1
    assert refusals > 400


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"../model/{SHARD}", "outside the model's folder"),
        ("/models/other.safetensors", "outside the model's folder"),
        ("pytorch_model.bin", "not a safetensors file"),
        ("a\0.safetensors", "not a safetensors file"),
        (7, "has no weight_map"),
    ],
)
def test_an_index_that_names_what_it_must_not(folder, name, cause):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"t1": name}}))
    refused(folder, cause)


def test_two_safetensors_models_in_one_folder(folder):
    shutil.copy(folder / SHARD, folder / "model.safetensors")
    refused(folder, "holds two models")


@pytest.mark.parametrize(
    ("quantisation", "cause"),
    [
        ({"quant_method": "awq", "bits": 4}, "quant_method 'awq'.*use a GGUF"),
        ({"quant_method": "gptq"}, "quant_method 'gptq'"),
        ("fp8", "no quant_method"),
        (compressed_tensors("group", type="int", num_bits=4), "4-bit int weights"),
        (compressed_tensors("channel", type="int"), "8-bit int weights"),
        (compressed_tensors("tensor_group", num_bits=4), "4-bit float weights"),
        (compressed_tensors("group", group_size=32), "scales for each group of 32"),
        (compressed_tensors("block", block_structure=[64, 64]), r"scales for each block of \[64, 64\]"),
        (compressed_tensors("channel") | {"transform_config": {"config_groups": {}}}, "rotates the weights"),
        (compressed_tensors("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (FP8_CONFIG | {"weight_block_size": [64, 64]}, r"weight_block_size \[64, 64\]"),
    ],
)
def test_a_quantisation_that_ktray_does_not_read(folder, quantisation, cause):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantisation}))
    refused(folder, cause)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_as_windows_saves_it(folder, encoding):
    (folder / "config.json").write_bytes('{\r\n  "name": "café"\r\n}\r\n'.encode(encoding))
    assert open_checkpoint(folder).metadata == {"name": "café"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"name": "café"}'.encode("cp1252"), "is not valid Unicode at byte 13; save it as UTF-8"),
        (b'{\n"a": 1,\n}', "is not valid JSON: .* line [23]"),
        (b"[" * 100000, "is nested too deeply"),
        (b"[]", "must hold a JSON object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_be_read(folder, content, cause):
    (folder / "config.json").write_bytes(content)
    refused(folder, f"config.json {cause}")
