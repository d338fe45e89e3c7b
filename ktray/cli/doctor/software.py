"""Checks of torch, the compilers and FlashInfer. What only a GPU needs is no problem where there is none."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sysconfig

from ktray.attention.toolkit import system_nvcc, wheel_nvcc
from ktray.cli.doctor.finding import Finding

_INSTALL = "Install ktray with its `cuda` extra."


def check_software(has_gpu: bool) -> list[Finding]:
    for_gpus = [_check_nvrtc(), _check_nvcc(), _check_host_compiler(), _check_ninja(), _check_flashinfer()]
    if not has_gpu:
        for_gpus = [f if f.status == "ok" else Finding(f.topic, f"{f.found} (only a GPU needs it)") for f in for_gpus]
    return [_check_torch(has_gpu), *for_gpus]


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
    remedy = "Point CUDA_HOME at a CUDA toolkit, or unset it and install ktray with its `cuda` extra."
    path = system_nvcc() or wheel_nvcc()
    if not path:
        return Finding("nvcc", "not found", "error", remedy)
    release = re.search(r"release (\d+)\.\d+", _version_text(str(path)))
    if not release:
        return Finding("nvcc", f"{path} does not run", "error", remedy)
    if int(release[1]) < 12:
        remedy = "FlashInfer needs CUDA 12 or later. Point CUDA_HOME at a newer toolkit, or take this one off PATH."
        return Finding("nvcc", f"{release[0]}, {path}", "error", remedy)
    return Finding("nvcc", f"{release[0]}, {path}")


def _check_host_compiler() -> Finding:
    compiler = os.environ.get("CXX", "c++")
    if text := _version_text(*compiler.split()):
        return Finding("C++ compiler", text.splitlines()[0])
    return Finding(
        "C++ compiler", f"{compiler} not found", "error", "Install g++, with which FlashInfer builds kernels."
    )


def _check_ninja() -> Finding:
    path = shutil.which("ninja") or shutil.which("ninja", path=sysconfig.get_path("scripts"))
    return Finding("ninja", path) if path else Finding("ninja", "not found", "error", _INSTALL)


def _check_flashinfer() -> Finding:
    """Importing it would take seconds."""
    try:
        version = importlib.metadata.version("flashinfer-python")
        requirements = importlib.metadata.requires("ktray") or []
    except importlib.metadata.PackageNotFoundError as error:
        return Finding("FlashInfer", f"{error.name} is not installed", "error", _INSTALL)
    pinned = re.search(r"flashinfer-python==([\w.]+)", "\n".join(requirements))
    if pinned and pinned[1] != version.partition("+")[0]:
        remedy = f"ktray calls its internals, which change between versions. Run pip install {pinned[0]}."
        return Finding("FlashInfer", version, "warning", remedy)
    return Finding("FlashInfer", version)


def _version_text(*command: str) -> str:
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True, check=True, timeout=60).stdout
    except (subprocess.SubprocessError, OSError):
        return ""
