"""Builds FlashInfer's kernel for latent attention on Hopper. It is the only one that needs nvcc.

`python -m ktray.attention.flashinfer_build` builds it ahead of time.

ktray calls the compiled module itself, which is why FlashInfer's version is pinned. Its wrapper classes
hold 24 MB each, a graph needs its own, and their planning costs far more than the planner that they call.
"""

import dataclasses
import functools
import os
import shlex
import shutil
import sysconfig
from pathlib import Path
from typing import Any

import torch

from ktray.attention.toolkit import BuildError, first_error, working_nvcc
from ktray.attention.workspace import MLA_RANK, MLA_ROPE_DIM
from ktray.ops.nvrtc import cache_folder, write_atomically

_TYPES = (torch.float16, torch.float16, torch.float16, torch.int32)  # queries, cache, results, indices


@functools.cache
def load_mla() -> Any:
    """The module, compiled unless FlashInfer's cache has it. Raises `BuildError`."""
    try:
        _point_flashinfer_at(working_nvcc())
        from flashinfer.jit.attention.modules import gen_batch_mla_module

        recipe = gen_batch_mla_module("fa3", *_TYPES, MLA_RANK, MLA_ROPE_DIM, use_profiler=False)
        # The adapter would copy each plan on the host and upload it; ktray uploads it with the step's indices.
        return dataclasses.replace(recipe, post_load_adapter=None).build_and_load()
    except ImportError as error:
        raise BuildError(f"FlashInfer cannot be imported ({error}); ktray's `cuda` extra installs it") from error
    except (OSError, RuntimeError) as error:
        raise BuildError(f"FlashInfer's kernel did not build ({first_error(str(error))})") from error


def _point_flashinfer_at(nvcc: Path) -> None:
    """FlashInfer reads its environment when it is imported."""
    home = nvcc.parents[1]
    os.environ |= {"CUDA_HOME": str(home), "FLASHINFER_NO_DOWNLOAD": "1"}
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not (home / "lib/libcudart.so.13").exists():
        return
    # These are NVIDIA's wheels. FlashInfer links with -lcudart -lcuda, and neither the wheels nor every driver has
    # files of those names. Linker scripts stand in; the second is empty as the module calls no driver function.
    scripts = cache_folder() / "link"
    write_atomically(scripts / "libcudart.so", b"INPUT(libcudart.so.13)\n")
    write_atomically(scripts / "libcuda.so", b"/* nothing */\n")
    flags = shlex.join([f"-L{scripts}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"])
    os.environ["FLASHINFER_EXTRA_LDFLAGS"] = f"{os.environ.get('FLASHINFER_EXTRA_LDFLAGS', '')} {flags}"


if __name__ == "__main__":
    if torch.cuda.get_device_capability(0)[0] == 9:
        load_mla()
