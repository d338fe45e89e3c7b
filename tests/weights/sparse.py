"""Safetensors files with true headers and holes for data."""

import json
import math
import os

_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}


def matrix_entries(name, rows, columns, dtype):
    """Name -> type and shape, with the scales if it is FP8."""
    scales = {f"{name}_scale_inv": ("F32", [math.ceil(rows / 128), columns // 128])} if dtype == "F8_E4M3" else {}
    return {name: (dtype, [rows, columns]), **scales}


def write_sparse_folder(folder, entries, shards, config):
    names, files = [*entries], {}
    for shard in range(shards):
        path, header, end = folder / f"model-{shard + 1:05}-of-{shards:06}.safetensors", {}, 0
        held = names[shard * len(names) // shards : (shard + 1) * len(names) // shards]
        # The order of the `safetensors` package: the widest type first, then by name.
        for name in sorted(held, key=lambda name: (-_BYTES[entries[name][0]], name)):
            dtype, shape = entries[name]
            start, end = end, end + _BYTES[dtype] * math.prod(shape)
            header[name], files[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}, path.name
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}, indent=2))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
