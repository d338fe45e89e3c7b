"""Writes model files as the tools that publish them do."""

import json

import gguf
import numpy as np
import safetensors.torch
import torch

FP8_CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def compressed_tensors(strategy, **changes):
    """A `quantization_config` for FP8, as llm-compressor writes it."""
    block = [128, 128] if strategy == "block" else None
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": strategy}
    weights |= {"group_size": 128 if strategy == "group" else None, "block_structure": block}
    activations = weights | {"strategy": "token", "dynamic": True, "group_size": None, "block_structure": None}
    group = {"targets": ["Linear"], "weights": weights | changes, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
        "transform_config": {},
    }


def numbered_tensors(count=6):
    return {f"t{i}": np.full((2, 32), i, np.float32) for i in range(count)}


def write_gguf(path, tensors=None, types=None, tokens=None, numbers=None, **options):
    """`options` are `GGUFWriter`'s, such as `split_max_tensors`. Returns the files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_name("small")
    for key, value in (numbers or {}).items():
        writer.add_uint16(key, value)
    if tokens:
        writer.add_token_list(tokens)
    for key, values in (tensors or numbered_tensors()).items():
        writer.add_tensor(key, values, raw_dtype=(types or {}).get(key))
    return _finish(writer, path)


def split_gguf(source, path, **options):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)


def write_folder(folder, tensors, config=None, shards=2):
    """Deals the tensors out in turn, so that a weight and its scales land in different files."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}, indent=2))
    files = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for file in {*files.values()}:
        held = {name: torch.as_tensor(values) for name, values in tensors.items() if files[name] == file}
        safetensors.torch.save_file(held, folder / file)
    return folder


def quantise_fp8(values, scale_type=torch.float32, strategy="block"):
    """The codes, their scales, and the float32 values that the two stand for. `strategy` is as in a config."""
    values, (rows, columns) = torch.as_tensor(values).float(), values.shape[-2:]
    height, width = {"block": (128, 128), "group": (1, 128), "channel": (1, columns), "tensor": (rows, columns)}[
        strategy
    ]
    padded = torch.nn.functional.pad(values, (0, -columns % width, 0, -rows % height))
    largest = padded.unflatten(-1, (-1, width)).unflatten(-3, (-1, height)).abs().amax(dim=(-3, -1))
    scales = (largest / 440).to(scale_type)
    spread = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :columns]
    codes = (values / spread).to(torch.float8_e4m3fn)
    return codes, scales.squeeze(-1) if strategy == "tensor" else scales, (codes.float() * spread).numpy()
