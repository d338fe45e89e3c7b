"""Finds the CUDA compiler that FlashInfer builds with. Imports no torch, so `ktray doctor` can always ask."""

import importlib.metadata
import os
import shutil
from pathlib import Path


def system_nvcc() -> Path | None:
    """The one that FlashInfer finds by itself."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(home, "bin", "nvcc")
    path = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    return Path(path) if path else None


def wheel_nvcc() -> Path | None:
    """The one from NVIDIA's wheels, which is used where the system has none."""
    try:
        return Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc")))
    except importlib.metadata.PackageNotFoundError:
        return None
