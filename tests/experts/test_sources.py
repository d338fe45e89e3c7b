"""The copies that fill a bank, carried out here into host memory."""

import ctypes
import mmap
import subprocess
import sys

import numpy as np
import pytest

from ktray import _native
from ktray.experts.slices import SliceMemory, slice_expert
from ktray.experts.sources import SlotShape, Sources, fill_buffers, page_spans, plan_copies
from ktray.weights.quant import Q4_K, Q6_K, Q8_0
from tests.support.experts import random_experts


@pytest.fixture(scope="module")
def experts():
    return random_experts([Q4_K, Q8_0, Q6_K], 7, 256, 768)


def sliced(experts, shards):
    """The same experts as layers 4 and 5, or nothing for a lone shard, which reads in place."""
    memories = [SliceMemory(2 * sum(expert.size for expert in experts)) for _ in range(shards * (shards > 1))]
    for shard, memory in enumerate(memories):
        for layer in (4, 5):
            memory.copy([slice_expert(expert, number, shard, shards) for number, expert in enumerate(experts)])
            memory.finish_layer(layer)
    return memories


@pytest.mark.parametrize("shards", [1, 2, 3, 4])
def test_copies_put_whole_experts_into_their_slots(experts, shards):
    memories, shape = sliced(experts, shards), SlotShape.of(experts[0], shards)
    sources = Sources([memory.file() for memory in memories] or [None])
    bank, chosen, slots = np.zeros(5 * shape.size, np.uint8), np.array([1, 2, 3, 6]), np.array([0, 1, 4, 2])
    addresses = sources.addresses(5, experts, shape)[chosen]
    for copy in plan_copies(addresses, shape.targets(bank.ctypes.data, 5), slots).tolist():
        ctypes.memmove(*copy)
    arrays = np.split(bank, np.cumsum([5 * matrix.size for matrix in shape.matrices])[:-1])
    gate, up, *downs = (array.reshape(5, matrix.rows, -1) for array, matrix in zip(arrays, shape.matrices, strict=True))
    for number, slot in zip(chosen, slots, strict=True):
        for held, weight in zip((gate, up, np.concatenate(downs, axis=2)), experts[number], strict=True):
            np.testing.assert_array_equal(held[slot], weight.data)
    assert not gate[3].any()


def test_neighbours_in_a_file_share_a_copy(experts):
    shape = SlotShape.of(experts[0], 1)
    addresses = Sources([None]).addresses(0, experts, shape)
    assert len(plan_copies(addresses[[0, 1, 2, 4, 5]], shape.targets(0, 8), np.arange(5))) == 2 * 3


def test_pages_that_touch_are_pinned_as_one_span():
    page, sizes = mmap.PAGESIZE, np.array([[0, 0, 100]])
    layers = [(np.array([[start]]), sizes) for start in (5 * page - 50, page + 1, 2 * page, 9 * page)]
    assert page_spans(layers) == [(page, 3 * page), (4 * page, 6 * page), (9 * page, 10 * page)]


def test_another_process_maps_a_shards_slices(experts):
    memory = sliced(experts, 2)[0]
    file = memory.file()
    script = (
        "import sys; from ktray.experts.slices import SliceFile\n"
        "sys.stdout.buffer.write(SliceFile(*sys.argv[1:3], {}).map()[int(sys.argv[3]) :][:144].tobytes())"
    )
    read = subprocess.check_output([sys.executable, "-c", script, file.path, file.name, str(file.offsets[5][2, 0])])
    assert read == experts[2].gate.data[0].tobytes()
    with pytest.raises(OSError, match="not the shard's memory"):
        file._replace(name="another's").map()


def test_neighbours_among_a_lone_shards_copies_share_a_copy_too(experts):
    memory, shape = SliceMemory(sum(expert.size for expert in experts)), SlotShape.of(experts[0], 1)
    memory.copy(experts)
    memory.finish_layer(0)
    addresses = Sources([memory.file()]).addresses(0, experts, shape)
    assert len(plan_copies(addresses[[0, 1, 2, 4, 5]], shape.targets(0, 8), np.arange(5))) == 2 * 3


@pytest.mark.parametrize("capacity", [1000, 600_000, 5_000_000])
def test_copies_of_any_size_pass_through_a_buffer_that_several_threads_fill(capacity):
    source, pool = np.random.default_rng(0).integers(256, size=3_000_000, dtype=np.uint8), _native.Pool([-1] * 3, True)
    spans = [(2_000_000, 1_000_000), (5, 1), (7, 999), (100_000, 1_300_001)]
    target, buffer = np.zeros_like(source), np.zeros(capacity, np.uint8)
    for batch in fill_buffers([(start, source.ctypes.data + start, size) for start, size in spans], capacity):
        sizes = [size for *_, size in batch]
        assert sum(sizes) <= capacity
        _native.gather_bytes(pool, buffer.ctypes.data, [(start, size) for _, start, size in batch])
        for (to, _, size), part in zip(batch, np.split(buffer, np.cumsum(sizes)), strict=False):
            target[to : to + size] = part
    expected = np.zeros_like(source)
    for start, size in spans:
        expected[start : start + size] = source[start : start + size]
    np.testing.assert_array_equal(target, expected)
