"""Builds FlashInfer's kernels, with NVIDIA's compiler wheels where there is no CUDA toolkit.

`python -m ktray.attention.flashinfer_build` builds the common ones side by side, ahead of time.

ktray calls the compiled modules itself, which is why FlashInfer's version is pinned. Its wrapper classes
hold 24 MB each, a graph needs its own, and their planning costs far more than the planner that they call.
"""

import dataclasses
import functools
import os
import shlex
import shutil
import sysconfig
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ktray.attention.toolkit import system_nvcc, wheel_nvcc
from ktray.attention.workspace import MLA_RANK, MLA_ROPE_DIM
from ktray.errors import KtrayError
from ktray.ops.nvrtc import cache_folder, write_atomically

_TYPES = (torch.float16, torch.float16, torch.float16, torch.int32)  # queries, cache, results, indices


def gqa_recipe(head_dim: int) -> Any:
    """The FlashAttention-2 prefill kernels. They decode too, on tensor cores and for any group size."""
    return _generators()._gen_batch_prefill_primary_module(
        "fa2",
        *_TYPES,
        head_dim_qk=head_dim,
        head_dim_vo=head_dim,
        pos_encoding_mode=0,
        use_sliding_window=False,
        use_logits_soft_cap=False,
        use_fp16_qk_reduction=False,
    )


def mla_recipe(hopper: bool) -> Any:
    backend = "fa3" if hopper else "fa2"
    recipe = _generators().gen_batch_mla_module(backend, *_TYPES, MLA_RANK, MLA_ROPE_DIM, use_profiler=False)
    # The adapter would copy each plan on the host and upload it; ktray uploads it with the step's indices.
    return dataclasses.replace(recipe, post_load_adapter=None)


def _build(recipe: Any) -> Any:
    try:
        return recipe.build_and_load()
    except (OSError, RuntimeError) as error:
        raise KtrayError(
            "FlashInfer's kernels did not build. They need g++, and either ktray's `cuda` extra or a CUDA "
            f"toolkit named by CUDA_HOME. The build ended with:\n{str(error)[-2000:]}"
        ) from error


@functools.cache
def load(recipe: Callable[[Any], Any], argument: int) -> Any:
    """The module that `recipe(argument)` describes, compiled unless FlashInfer's cache has it."""
    return _build(recipe(argument))


@functools.cache
def _generators() -> Any:
    """FlashInfer reads its environment when it is imported."""
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    if not shutil.which("ninja"):
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if not system_nvcc() and (nvcc := wheel_nvcc()):
        _use_compiler_wheels(nvcc.parents[1])
    try:
        from flashinfer.jit.attention import modules
    except ImportError as error:
        raise KtrayError(f"a GPU needs FlashInfer ({error}); install ktray with its `cuda` extra") from error
    return modules


def _use_compiler_wheels(home: Path) -> None:
    """Point FlashInfer at the toolkit that NVIDIA's wheels add up to."""
    # FlashInfer links with -lcudart -lcuda, and neither the wheels nor every driver has files of those
    # names. Linker scripts stand in; the second is empty because the modules call no driver function.
    scripts = cache_folder() / "link"
    write_atomically(scripts / "libcudart.so", b"INPUT(libcudart.so.13)\n")
    write_atomically(scripts / "libcuda.so", b"/* nothing */\n")
    flags = shlex.join([f"-L{scripts}", f"-L{home / 'lib'}", f"-Wl,-rpath,{home / 'lib'}"])
    os.environ["FLASHINFER_EXTRA_LDFLAGS"] = f"{os.environ.get('FLASHINFER_EXTRA_LDFLAGS', '')} {flags}"
    os.environ["CUDA_HOME"] = str(home)


def build_common() -> None:
    recipes = [gqa_recipe(64), gqa_recipe(128), mla_recipe(hopper=False)]
    if torch.cuda.get_device_capability(0)[0] == 9:
        recipes.append(mla_recipe(hopper=True))
    with ThreadPoolExecutor(len(recipes)) as pool:
        list(pool.map(_build, recipes))


if __name__ == "__main__":
    build_common()
