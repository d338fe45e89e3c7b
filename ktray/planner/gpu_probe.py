"""Finds this machine's GPUs. Each one is either usable, or comes with the reason why it is not."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ktray.experts.sysfs import read_number, read_text
from ktray.planner.cuda_probe import CudaError, ask_cuda
from ktray.planner.gpu import NEEDS_NVIDIA, OLDEST_DRIVER, Gpu, capability_problem, driver_problem
from ktray.planner.nvidia_smi import Card, NvidiaSmiError, find_nvidia_smi, list_cards

_PCI_DEVICES = "sys/bus/pci/devices"
_NVIDIA, _AMD, _INTEL = "0x10de", "0x1002", "0x8086"
_DISPLAY_CLASS, _ACCELERATOR_CLASS = "0x03", "0x12"  # AMD's Instinct cards have the second
_INTEL_GRAPHICS_ADDRESS = "0000:00:02.0"
_SMALLEST_AMD_CARD = 3 << 30  # the graphics of a Ryzen processor have 2 GiB or less by default
_CUDA_13 = 13000
_INSTALL_DRIVER = f"install NVIDIA's driver {OLDEST_DRIVER} or later"


class GpuSurvey(NamedTuple):
    gpus: tuple[Gpu, ...]  # those that nvidia-smi lists and CUDA_VISIBLE_DEVICES allows, usable or not
    notes: tuple[str, ...]  # on all other GPUs
    driver: str | None = None


def survey_gpus(root: Path = Path("/")) -> GpuSurvey:
    """Ray shuffles CUDA_VISIBLE_DEVICES for its workers, so the order is nvidia-smi's."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return GpuSurvey((), ())
    tool, cards, notes = find_nvidia_smi(), [], []
    try:
        cards = list_cards(tool) if tool else []
    except NvidiaSmiError as error:
        notes.append(f"nvidia-smi failed ({error}); reboot if the driver was updated, or else {_INSTALL_DRIVER}")

    if visible is None or not cards:
        gpus = [_describe(card, root) for card in cards]
    else:
        names = [*dict.fromkeys(filter(None, map(str.strip, visible.split(","))))]
        instances = sorted(name for name in names if name.startswith("MIG-"))
        gpus = [_describe(card, root) for card in cards if any(_is_named(card, name) for name in names)]
        gpus += [_ask_cuda_about(Gpu(name, "MIG instance", 0), name, cards[0].driver, True) for name in instances]
        if unknown := [n for n in names if n not in instances and not any(_is_named(card, n) for card in cards)]:
            notes.append(f"CUDA_VISIBLE_DEVICES names {', '.join(unknown)}, which nvidia-smi does not list")
    if not tool or cards:
        notes += _unlisted_nvidia_cards(root, cards)
    notes += _other_vendors_cards(root, with_integrated=not cards)
    return GpuSurvey(tuple(gpus), tuple(notes), next((card.driver for card in cards if card.driver), None))


def _is_named(card: Card, name: str) -> bool:
    return name == str(card.index) if name.isdecimal() else (card.uuid or "").startswith(name)


def _describe(card: Card, root: Path) -> Gpu:
    gpu = Gpu(
        uuid=card.uuid or str(card.index),
        name=card.name,
        free_bytes=card.free_bytes or 0,
        capability=card.capability,
        total_bytes=card.total_bytes or 0,
        numa_node=read_number(root / _PCI_DEVICES / card.pci_address / "numa_node") if card.pci_address else None,
    )
    if card.fault:
        return replace(gpu, problem=f"nvidia-smi reports '{card.fault}'; reset the card or reboot")
    if problem := capability_problem(card.capability):
        return replace(gpu, problem=problem)
    is_described = None not in (card.free_bytes, card.total_bytes, card.capability, card.driver)
    has_own_uuid = gpu.uuid.startswith("GPU-") and not card.has_mig
    if is_described and has_own_uuid and not driver_problem(card.driver):
        return gpu
    return _ask_cuda_about(gpu, gpu.uuid if has_own_uuid else str(card.index), card.driver, card.has_mig)


def _ask_cuda_about(gpu: Gpu, selector: str, driver: str | None, is_mig: bool) -> Gpu:
    """nvidia-smi gives no memory for a GB10 or a Jetson, and for a card with MIG either none or the whole card's.

    CUDA also has the last word on an old driver, which NVIDIA's forward-compatibility package can bring up to date.
    """
    try:
        device = ask_cuda(selector)
    except CudaError as error:
        hint = "; it is in MIG mode, so it needs an instance" * is_mig
        return replace(gpu, problem=driver_problem(driver) or f"CUDA cannot open it ({error}){hint}")
    problem = capability_problem(device.capability)
    if not problem and device.cuda_version < _CUDA_13:
        problem = driver_problem(driver) or f"its driver does not run CUDA 13; {_INSTALL_DRIVER}"
    return replace(
        gpu,
        uuid=f"{'MIG' if is_mig else 'GPU'}-{device.uuid}",
        name=device.name,
        free_bytes=device.free_bytes,
        capability=device.capability,
        total_bytes=device.total_bytes,
        has_unified_memory=device.is_integrated,
        problem=problem,
    )


def _pci_gpus(root: Path, vendor: str, *classes: str) -> Iterator[Path]:
    for device in sorted(root.glob(f"{_PCI_DEVICES}/*")):
        if read_text(device / "vendor") == vendor and read_text(device / "class").startswith(classes):
            yield device


def _unlisted_nvidia_cards(root: Path, cards: Sequence[Card]) -> Iterator[str]:
    """A container sees all of the host's PCI devices, so cards that work but were not given to it need no note."""
    for device in _pci_gpus(root, _NVIDIA, _DISPLAY_CLASS):
        driver = (device / "driver").resolve().name if (device / "driver").is_symlink() else None
        if not cards:
            cause = f"nvidia-smi is missing; {_INSTALL_DRIVER}, or start the container with --gpus all"
        elif driver == "nvidia" or any(card.pci_address == device.name for card in cards):
            continue
        else:
            cause = f"it is bound to the driver {driver}" if driver else "NVIDIA's driver has not taken it; see dmesg"
        yield f"the NVIDIA GPU at {device.name} cannot be used: {cause}"


def _other_vendors_cards(root: Path, with_integrated: bool) -> Iterator[str]:
    """Beside an NVIDIA card, nobody expects the processor's own graphics to be used."""
    for device in _pci_gpus(root, _AMD, _DISPLAY_CLASS, _ACCELERATOR_CLASS):
        if with_integrated or (read_number(device / "mem_info_vram_total") or _SMALLEST_AMD_CARD) >= _SMALLEST_AMD_CARD:
            yield f"the AMD GPU at {device.name} cannot be used: {NEEDS_NVIDIA}"
    for device in _pci_gpus(root, _INTEL, _DISPLAY_CLASS):
        if with_integrated or device.name != _INTEL_GRAPHICS_ADDRESS:
            yield f"the Intel GPU at {device.name} cannot be used: {NEEDS_NVIDIA}"
