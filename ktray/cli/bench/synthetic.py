"""Writes a GGUF file with a real model's shape, Q4_K_M's types, random weights and no tokenizer."""

import ctypes
import errno
import functools
import math
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from ktray.cli.bench.blocks import BLOCK_TYPES, random_blocks
from ktray.cli.bench.shapes import SHAPES, Dimensions, Shape
from ktray.errors import KtrayError, format_bytes
from ktray.weights.quant import F32, Q4_K, Q6_K, Q8_0, QuantType
from ktray.weights.weight import Weight

# Routing must follow the token, or all sequences would read the same experts, out of the processor's cache.
# With these deviations a layer adds at most 0.7 to the residual's, so after 61 layers the embedding is
# still 99% of its variance. Logits get a deviation below 1, so sampling gives varied tokens.
_WEIGHT_DEVIATION = 0.01
_EMBEDDING_DEVIATION = 64.0

# A tensor is a run of pieces, each copied from a random place in a pool of blocks.
_POOL_BYTES = 32 << 20
_PIECE_BYTES = 8 << 20

_MADV_POPULATE_WRITE = 23
_libc = ctypes.CDLL(None, use_errno=True)


@dataclass(frozen=True)
class _Tensor:
    name: str
    dimensions: Dimensions
    type: QuantType
    data: np.ndarray | None = None  # its bytes, unless they are random

    @property
    def size(self) -> int:
        return self.type.row_bytes(math.prod(self.dimensions))


def write_synthetic(path: Path, shape: str, layers: int | None = None, expert_type: str | None = None) -> None:
    """The same arguments give the same file."""
    if shape not in SHAPES:
        raise KtrayError(f"there is no synthetic shape {shape!r}; choose {' or '.join(SHAPES)}")
    if layers is not None and layers < 1:
        raise KtrayError(f"a model needs at least 1 layer, not {layers}")
    if expert_type is not None and expert_type.upper() not in BLOCK_TYPES:
        raise KtrayError(f"there are no synthetic experts of type {expert_type!r}; choose {', '.join(BLOCK_TYPES)}")
    experts = BLOCK_TYPES[expert_type.upper()] if expert_type else None
    write_model(path, f"Synthetic {shape}", SHAPES[shape](layers), experts, {})


def write_model(path: Path, title: str, model: Shape, experts: QuantType | None, given: Mapping[str, Weight]) -> None:
    """Tensors that are not `given` are random. The file appears whole or not at all, and replaces nothing."""

    def tensor(name: str, dimensions: Dimensions) -> _Tensor:
        if name in given:
            assert given[name].shape == dimensions
            return _Tensor(name, dimensions, given[name].type, given[name].data.reshape(-1))
        if experts and "_exps." in name:
            return _Tensor(name, dimensions, experts)
        return _Tensor(name, dimensions, _q4_k_m_type(name, dimensions, len(model.layers)))

    tensors = [tensor(*item) for item in model.tensors().items()]
    try:
        _refuse_to_replace(path)
        _check_space(path, sum(tensor.size for tensor in tensors))
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        try:
            _write_header(partial, title, model, tensors)
            _append_weights(partial, tensors)
            _refuse_to_replace(path)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise KtrayError(f"cannot write {path}: {error.strerror}") from None


def _q4_k_m_type(name: str, dimensions: Dimensions, layers: int) -> QuantType:
    if len(dimensions) == 1 or "ffn_gate_inp" in name:
        return F32
    if dimensions[-1] % Q4_K.block_size:
        return Q8_0
    if ".attn_v." in name or ".ffn_down" in name:
        # The first and last eighth of the layers get more bits, and every third one between.
        layer, middle = int(name.split(".")[1]), range(layers // 8, 7 * layers // 8)
        return Q6_K if layer not in middle or layer in middle[2::3] else Q4_K
    return Q6_K if name == "output.weight" else Q4_K


def _refuse_to_replace(path: Path) -> None:
    if os.path.lexists(path):
        raise KtrayError(f"{path} exists; leave out --synthetic to measure it, or choose another name")


def _check_space(path: Path, size: int) -> None:
    free = shutil.disk_usage(path.parent).free
    if size > free:
        raise KtrayError(
            f"{path} needs {format_bytes(size)}, its folder has {format_bytes(free)} free; "
            "use fewer --layers or another folder"
        )


def _write_header(path: Path, title: str, model: Shape, tensors: list[_Tensor]) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_name(title)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(model.vocab_size)
    writer.add_embedding_length(model.hidden)
    writer.add_block_count(len(model.layers))
    for key, value in model.settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    for tensor in tensors:
        stored_as = gguf.GGMLQuantizationType(tensor.type.id)
        writer.add_tensor_info(tensor.name, tensor.dimensions, np.dtype(np.float32), tensor.size, stored_as)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()


def _append_weights(path: Path, tensors: list[_Tensor]) -> None:
    """Through one mapping. Threads would take turns at `write`, which locks the file, and at `mmap`."""
    with path.open("r+b") as file:
        pieces = list(_pieces(tensors, start=file.seek(0, os.SEEK_END)))
        file.truncate(max(offset + len(data) for offset, data in pieces))
        memory = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16))
    try:
        for _ in threads.map(lambda piece: _write_at(memory, *piece), pieces):
            pass
    finally:
        threads.shutdown(cancel_futures=True)


def _pieces(tensors: list[_Tensor], start: int) -> Iterator[tuple[int, np.ndarray]]:
    """Offsets in the file, each with the bytes to put there."""
    rng = np.random.default_rng(0)

    @functools.cache
    def pool(type: QuantType, deviation: float) -> np.ndarray:
        return random_blocks(type, _POOL_BYTES // type.block_bytes, deviation, rng)

    for tensor in tensors:
        start += -start % gguf.GGUF_DEFAULT_ALIGNMENT
        if tensor.data is not None:
            yield start, tensor.data
        elif len(tensor.dimensions) == 1:
            yield start, np.full(tensor.dimensions, "norm" in tensor.name, np.float32).view(np.uint8)
        else:
            is_embedding = tensor.name == "token_embd.weight"
            blocks = pool(tensor.type, _EMBEDDING_DEVIATION if is_embedding else _WEIGHT_DEVIATION)
            stride = _PIECE_BYTES - _PIECE_BYTES % tensor.type.block_bytes
            for done in range(0, tensor.size, stride):
                count = min(stride, tensor.size - done) // tensor.type.block_bytes
                first = rng.integers(len(blocks) - count)
                yield start + done, blocks[first : first + count].reshape(-1)
        start += tensor.size


def _write_at(memory: np.ndarray, offset: int, data: np.ndarray) -> None:
    pages = memory[offset - offset % mmap.PAGESIZE : offset + len(data)]
    # One call instead of a fault for each page. From Linux 5.14 on, it also makes a full disk an error, not SIGBUS.
    if _advise(pages, _MADV_POPULATE_WRITE) == errno.EFAULT:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    memory[offset : offset + len(data)] = data
    _advise(pages, mmap.MADV_DONTNEED)  # or one thread would unmap them all at the end


def _advise(pages: np.ndarray, advice: int) -> int:
    """Returns the error number, or 0. `mmap.madvise` would hold the GIL."""
    failed = _libc.madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(len(pages)), advice)
    return ctypes.get_errno() if failed else 0
