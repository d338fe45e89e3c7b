"""Copies of the tiny models' files, with changes."""

import json
from dataclasses import replace

import gguf
import numpy as np
import safetensors.torch

from tests.support.tiny import tiny_model
from tests.weights.files import write_folder


class Draft:
    """A tiny model's GGUF, to be edited. Keys lack the architecture, and tensors are (data, type)."""

    def __init__(self, family, form="gguf-quant"):
        self._model = tiny_model(family, form)
        reader = gguf.GGUFReader(self._model.path)
        self._architecture = reader.fields["general.architecture"].contents()
        self.settings = {
            name.partition(".")[2]: (field.contents(), field.types[0])
            for name, field in reader.fields.items()
            if name.startswith(self._architecture)
        }
        self.other_settings = {}  # under their whole keys
        self.tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}

    def add_floats(self, name, values):
        self.tensors[name] = np.ascontiguousarray(values, np.float32), gguf.GGMLQuantizationType.F32

    def set(self, key, value):
        self.settings[key] = value, _kind(value)

    def fuse_qkv(self, suffix):
        for layer in range(3):
            parts = [self.tensors.pop(f"blk.{layer}.attn_{part}.{suffix}") for part in "qkv"]
            if len({kind for _, kind in parts}) == 1:
                self.tensors[f"blk.{layer}.attn_qkv.{suffix}"] = (
                    np.concatenate([data for data, _ in parts]),
                    parts[0][1],
                )
            else:
                self.add_floats(f"blk.{layer}.attn_qkv.{suffix}", np.vstack([gguf.dequantize(*part) for part in parts]))

    def write(self, folder):
        path = folder / "edited.gguf"
        writer = gguf.GGUFWriter(path, self._architecture)
        writer.add_tokenizer_model("none")
        for key, (value, kind) in self.settings.items():
            writer.add_key_value(f"{self._architecture}.{key}", value, kind)
        for key, value in self.other_settings.items():
            writer.add_key_value(key, value, _kind(value))
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return replace(self._model, path=path)


def _kind(value):
    return gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)


def stored_tensors(model):
    files = sorted(model.path.glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def edited_folder(folder, family, changes=None, without=(), extra_tensors=None):
    """`changes` and `without` are about the keys of config.json. The reference stays that of the original."""
    model = tiny_model(family, "safetensors")
    config = {key: value for key, value in (model.config | (changes or {})).items() if key not in without}
    if extra_tensors:
        write_folder(folder, stored_tensors(model) | extra_tensors, config)
    else:
        for file in folder.glob("model*"):
            file.unlink()
        for file in model.path.glob("model*"):
            (folder / file.name).symlink_to(file)
        (folder / "config.json").write_text(json.dumps(config))
    return replace(model, path=folder, config=config)
