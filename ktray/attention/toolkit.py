"""Finds a CUDA compiler that FlashInfer can build with. Imports no torch, so `ktray doctor` can always ask."""

import contextlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from ktray.errors import KtrayError

# An nvcc can fail on any source: it may be too old for Hopper, or not know this system's g++ or C library.
_TRIAL_SOURCE = """
#include <cmath>
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1206
#error FlashInfer needs CUDA 12.6 or later
#endif
__global__ void trial() {}
"""


class BuildError(KtrayError):
    """FlashInfer's kernel cannot be compiled on this machine."""


def wheel_nvcc() -> Path | None:
    """The one from NVIDIA's wheels, which the `cuda` extra installs."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc")))
    return None


def working_nvcc() -> Path:
    """The first that compiles a trial source. The wheel's comes first, since it matches torch's CUDA libraries."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    places = [wheel_nvcc(), *(Path(home, "bin/nvcc") for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    failures = []
    for nvcc in dict.fromkeys(Path(found).resolve() for place in places if place and (found := shutil.which(place))):
        if not (failure := _try_compiling(nvcc)):
            return nvcc
        failures.append(f"{nvcc} does not work here ({failure})")
    raise BuildError(", and ".join(failures) or "there is no nvcc, which ktray's `cuda` extra installs")


def _try_compiling(nvcc: Path) -> str | None:
    """The compiler's complaint, if it has one."""
    host_compiler = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []  # as FlashInfer will choose it
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text(_TRIAL_SOURCE)
        command = [str(nvcc), *host_compiler, "-arch=sm_90a", "-cubin", "trial.cu"]
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=120)
        except (OSError, subprocess.SubprocessError) as error:
            return str(error)
    return first_error(result.stderr + result.stdout) if result.returncode else None


def first_error(log: str) -> str:
    """The line of a compiler's output that says most."""
    found = re.search(r"^.*\b(error\b.*:|fatal\b).*", log, re.MULTILINE)
    return (found[0] if found else log.strip().partition("\n")[0]).strip()[:300] or "it failed without a message"
