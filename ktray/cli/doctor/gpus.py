"""Checks of the GPUs and their driver, by nvidia-smi."""

import os
import subprocess
from pathlib import Path

from ktray.cli.doctor.finding import Finding
from ktray.errors import format_bytes
from ktray.planner.hardware import OLDEST_CAPABILITY, Gpu, Hardware, find_nvidia_smi

_OLDEST_DRIVER = 580  # for CUDA 13, with which the `cuda` extra compiles
_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER = "0x03"


def check_gpus(hardware: Hardware, root: Path) -> list[Finding]:
    tool = find_nvidia_smi()
    if not tool:
        return [_without_driver(root)]
    command = [tool, "--query-gpu=uuid,memory.total,driver_version", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (subprocess.SubprocessError, OSError) as error:
        return [_broken_driver(str(error))]
    rows = {row[0]: row[1:] for line in result.stdout.splitlines() if len(row := line.split(", ")) == 3}
    if result.returncode or not rows:
        return [_broken_driver((result.stdout + result.stderr).strip().partition("\n")[0])]
    if not hardware.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return [_broken_driver("it does not tell how much memory is free")]
        found = f"CUDA_VISIBLE_DEVICES='{visible}' hides all {len(rows)}"
        return [Finding("GPUs", found, "warning", "Unset it, or everything runs on the CPU.")]
    cards = [_check_card(index, gpu, rows[gpu.uuid][0]) for index, gpu in enumerate(hardware.gpus)]
    return [*cards, _check_driver(rows[hardware.gpus[0].uuid][1])]


def _without_driver(root: Path) -> Finding:
    for device in root.glob("sys/bus/pci/devices/*"):
        vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
        if vendor == _NVIDIA and kind.startswith(_DISPLAY_CONTROLLER):
            remedy = f"Install NVIDIA's driver {_OLDEST_DRIVER} or later, or start the container with --gpus all."
            return Finding("GPUs", f"an NVIDIA card is at {device.name}, but nvidia-smi is missing", "warning", remedy)
    return Finding("GPUs", "none; everything runs on the CPU")


def _broken_driver(message: str) -> Finding:
    remedy = f"Reboot if the driver was updated; otherwise install NVIDIA's driver {_OLDEST_DRIVER} or later."
    return Finding("GPUs", f"nvidia-smi failed: {message}", "warning", remedy)


def _check_card(index: int, gpu: Gpu, mebibytes: str) -> Finding:
    topic, total = f"GPU {index}", int(mebibytes) << 20
    memory = f"{format_bytes(gpu.free_bytes)} of {format_bytes(total)} free"
    found = f"{gpu.name}, compute capability {gpu.capability}, {memory}"
    if not gpu.is_supported:
        remedy = f"ktray needs {OLDEST_CAPABILITY} (RTX 30 series, A100) or later, and leaves this card out."
        return Finding(topic, found, "warning", remedy)
    if gpu.free_bytes < 0.8 * total:
        return Finding(
            topic, found, "warning", "ktray plans with what is free. Stop the programs that nvidia-smi lists."
        )
    return Finding(topic, found)


def _check_driver(version: str) -> Finding:
    if int(version.partition(".")[0]) < _OLDEST_DRIVER:
        remedy = f"Kernels built with CUDA 13 need driver {_OLDEST_DRIVER} or later. On WSL2, update it in Windows."
        return Finding("GPU driver", version, "warning", remedy)
    return Finding("GPU driver", version)
