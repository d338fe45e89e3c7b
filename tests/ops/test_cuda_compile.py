"""The GPU kernels are compiled here for consumer cards, which needs no GPU."""

import re
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest

from ktray.attention import expanded, gpu, paged, workspace
from ktray.attention.spec import GqaSpec, MlaSpec
from ktray.ops import cuda_experts, nvrtc
from ktray.ops.cuda import kernels_for
from ktray.weights.quant import Q6_K, QUANT_TYPES

CONSUMER_CARDS = ("sm_86", "sm_89", "sm_120")  # the RTX 30, 40 and 50 series
SHARED_BYTES = 99 * 1024


def largest_shared_section(cubin):
    """The static shared memory, from the ELF sections."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    size, count, names_index = struct.unpack_from("<HHH", cubin, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + i * size) for i in range(count)]
    names = sections[names_index][1]
    return max((n for name, _, n in sections if cubin.startswith(b".nv.shared", names + name)), default=0)


@pytest.fixture
def sources(tmp_path, monkeypatch):
    folder = tmp_path / "kernels" / "gpu"
    folder.mkdir(parents=True)
    (folder / "value.cuh").write_text("constexpr int kValue = 1;")
    (folder / "put.cu").write_text('#include "value.cuh"\n__global__ void put(int* out) { *out = kValue; }')
    monkeypatch.setattr(nvrtc, "SOURCES", folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return folder


@pytest.mark.parametrize(
    ("types", "architecture"),
    [
        pytest.param([Q6_K], "sm_86", id="one type"),
        *(pytest.param(QUANT_TYPES.values(), name, id=name, marks=pytest.mark.slow) for name in CONSUMER_CARDS),
    ],
)
def test_every_kernel_compiles_for_consumer_cards_within_their_shared_memory(types, architecture):
    """Q6_K's tiles need the most, and the floats' gemv. The other decoders are compiled as host C++ too."""
    listed = [*kernels_for(types), *cuda_experts.kernels_for(types), *gpu.GQA_DECODE.values(), *expanded.KERNELS]
    for fp8 in (False, True):
        specs = [GqaSpec(1, 1, size, 1, None, fp8) for size in workspace.GQA_HEAD_DIMS]
        listed += map(paged.kernel_for, [*specs, MlaSpec(1, 512, 64, 1, None, fp8)])
    dynamic = {(kernel.file, kernel.name): kernel.shared_bytes for kernel in listed}
    # Any one kernel of a file brings with it all those that are not templates.
    for path in nvrtc.SOURCES.glob("*.cu"):
        if path.name not in {file for file, _ in dynamic}:
            first = re.search(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", path.read_text())
            dynamic[path.name, f"ktray::{first[1]}"] = 0
    with ThreadPoolExecutor(4) as pool:
        cubins = pool.map(lambda key: nvrtc.compile_kernel(*key, architecture)[1], dynamic)
        static = [*map(largest_shared_section, cubins)]
    assert max(static) > 0
    assert max(map(sum, zip(static, dynamic.values(), strict=True))) <= SHARED_BYTES


def test_a_compiled_kernel_comes_from_the_cache(sources, monkeypatch):
    first = nvrtc.compile_kernel("put.cu", "put", "sm_86")
    monkeypatch.delattr(nvrtc, "_run_nvrtc")
    assert nvrtc.compile_kernel("put.cu", "put", "sm_86") == first


def test_another_header_or_architecture_is_compiled_afresh(sources):
    first = nvrtc.compile_kernel("put.cu", "put", "sm_86")
    assert nvrtc.compile_kernel("put.cu", "put", "sm_89") != first
    (sources / "value.cuh").write_text("constexpr int kValue = 2;")
    assert nvrtc.compile_kernel("put.cu", "put", "sm_86") != first


def test_a_cache_that_cannot_be_written_is_no_error(sources, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(sources / "put.cu"))
    assert nvrtc.compile_kernel("put.cu", "put", "sm_86")[1].startswith(b"\x7fELF")


def test_a_failure_carries_the_compilers_message(sources):
    (sources / "value.cuh").write_text("")
    with pytest.raises(nvrtc.CudaError, match='"kValue" is undefined'):
        nvrtc.compile_kernel("put.cu", "put", "sm_86")
