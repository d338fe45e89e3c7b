"""Checks of torch and the GPU's compilers. What this machine's GPUs do not need is no problem."""

import importlib.metadata
import re

from ktray.attention.toolkit import BuildError, working_nvcc
from ktray.cli.doctor.finding import Finding

_INSTALL = "Install ktray with its `cuda` extra."
_WITHOUT_FLASHINFER = "Until then, models with latent attention are slower in long contexts."


def check_software(has_gpu: bool) -> list[Finding]:
    torch, nvrtc = _check_torch(has_gpu), _check_nvrtc()
    if not has_gpu and nvrtc.status != "ok":
        nvrtc = Finding(nvrtc.topic, f"{nvrtc.found} (only a GPU needs it)")
    if has_gpu and torch.status == "ok" and _has_hopper():
        return [torch, nvrtc, _check_nvcc(), _check_flashinfer()]
    return [torch, nvrtc]


def _has_hopper() -> bool:
    """Only an H100 or H200 runs a kernel of FlashInfer's."""
    import torch

    return any(torch.cuda.get_device_capability(index)[0] == 9 for index in range(torch.cuda.device_count()))


def _check_torch(has_gpu: bool) -> Finding:
    try:
        import torch
    except (ImportError, OSError) as error:
        return Finding("torch", f"cannot be imported: {error}", "error", "Run pip install --force-reinstall torch.")
    cuda = torch.version.cuda
    found = f"{torch.__version__}, built " + (f"for CUDA {cuda}" if cuda else "without CUDA")
    if has_gpu and not cuda:
        return Finding("torch", found, "error", "Install a CUDA build of torch, or serve with --device cpu.")
    if has_gpu and not torch.cuda.is_available():
        remedy = f"Install a driver that supports CUDA {cuda}, or serve with --device cpu."
        return Finding("torch", f"{found}, cannot open the GPU", "error", remedy)
    return Finding("torch", found)


def _check_nvrtc() -> Finding:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except ImportError:
        return Finding("NVRTC", "cuda-bindings is not installed", "error", _INSTALL)
    except RuntimeError:
        return Finding("NVRTC", "libnvrtc cannot be loaded", "error", _INSTALL)
    return Finding("NVRTC", f"{major}.{minor}")


def _check_nvcc() -> Finding:
    try:
        return Finding("nvcc", str(working_nvcc()))
    except BuildError as error:
        remedy = "Install g++ and ktray's `cuda` extra, or point CUDA_HOME at a toolkit that supports this system."
        return Finding("nvcc", str(error), "warning", f"{remedy} {_WITHOUT_FLASHINFER}")


def _check_flashinfer() -> Finding:
    """Importing it would take seconds."""
    try:
        version = importlib.metadata.version("flashinfer-python")
        requirements = importlib.metadata.requires("ktray") or []
    except importlib.metadata.PackageNotFoundError as error:
        return Finding("FlashInfer", f"{error.name} is not installed", "warning", f"{_INSTALL} {_WITHOUT_FLASHINFER}")
    pinned = re.search(r"flashinfer-python==([\w.]+)", "\n".join(requirements))
    if pinned and pinned[1] != version.partition("+")[0]:
        remedy = f"ktray calls its internals, which change between versions. Run pip install {pinned[0]}."
        return Finding("FlashInfer", version, "warning", remedy)
    return Finding("FlashInfer", version)
