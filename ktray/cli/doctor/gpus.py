"""Checks of the GPUs and their driver."""

import os

from ktray.cli.doctor.finding import Finding
from ktray.errors import format_bytes
from ktray.planner.gpu import OLDEST_DRIVER, Gpu, driver_problem
from ktray.planner.hardware import Hardware
from ktray.planner.nvidia_smi import find_nvidia_smi


def check_gpus(hardware: Hardware) -> list[Finding]:
    outcome = "ktray leaves it out." if hardware.usable_gpus else "Without a usable GPU, everything runs on the CPU."
    findings = [_check_card(index, gpu, outcome) for index, gpu in enumerate(hardware.gpus)]
    findings += [Finding("GPUs", note, "warning", outcome) for note in hardware.gpu_notes]
    if hardware.gpu_driver:
        findings.append(_check_driver(hardware.gpu_driver, bool(hardware.usable_gpus)))
    if findings:
        return findings
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None and find_nvidia_smi():
        found = f"CUDA_VISIBLE_DEVICES='{visible}' hides them all"
        return [Finding("GPUs", found, "warning", "Unset it, or everything runs on the CPU.")]
    return [Finding("GPUs", "none; everything runs on the CPU")]


def _check_card(index: int, gpu: Gpu, outcome_if_unusable: str) -> Finding:
    topic = f"GPU {index}"
    if not gpu.is_supported:
        return Finding(topic, f"{gpu.name} cannot be used: {gpu.problem}", "warning", outcome_if_unusable)
    found = f"{gpu.name}, compute capability {gpu.capability}, "
    if gpu.has_unified_memory:
        return Finding(topic, f"{found}unified memory, of which it gets {format_bytes(gpu.free_bytes)}")
    found += f"{format_bytes(gpu.free_bytes)} of {format_bytes(gpu.total_bytes)} free"
    if gpu.free_bytes < 0.8 * gpu.total_bytes:
        remedy = "ktray plans with what is free. Stop the programs that nvidia-smi lists."
        return Finding(topic, found, "warning", remedy)
    return Finding(topic, found)


def _check_driver(version: str, runs_cuda_13: bool) -> Finding:
    if not driver_problem(version):
        return Finding("GPU driver", version)
    if runs_cuda_13:
        return Finding("GPU driver", f"{version}, with forward compatibility for CUDA 13")
    remedy = f"Kernels built with CUDA 13 need driver {OLDEST_DRIVER} or later. On WSL2, update it in Windows."
    return Finding("GPU driver", version, "warning", remedy)
