"""Runs nvidia-smi, and reads as much as it can tell about each card."""

import re
import shutil
import subprocess
from dataclasses import dataclass

_FIELDS = (
    "index",
    "uuid",
    "pci.bus_id",
    "driver_version",
    "compute_cap",
    "memory.free",
    "memory.total",
    "mig.mode.current",
    "pstate",  # a card that needs a reset says so here, while it still reports its memory
    "name",  # last, since it may contain a comma
)
_NO_VALUE = re.compile(r"\[.*\]|N/A|ERR!")
_FAULTS = ("[GPU requires reset]", "[GPU is lost]", "[GPU has fallen off the bus]")
_LOST_CARD = re.compile(r"Unable to determine the device handle for GPU ?(?:(\d+): )?([0-9a-f:.]+): (.*)", re.I)
_UNKNOWN_FIELD = re.compile(r'Field "(.+)" is not a valid field')
_TIMEOUT_SECONDS = 60
_WSL_TOOL = "/usr/lib/wsl/lib/nvidia-smi"  # which is not on the PATH of a service or of sudo


@dataclass(frozen=True)
class Card:
    """None stands for what nvidia-smi gives as [N/A], [Not Supported], [Insufficient Permissions] and the like."""

    index: int
    name: str = "NVIDIA GPU"
    uuid: str | None = None
    pci_address: str | None = None  # as in /sys/bus/pci/devices
    driver: str | None = None
    capability: float | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None
    has_mig: bool = False
    fault: str | None = None


class NvidiaSmiError(Exception):
    pass


def find_nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which(_WSL_TOOL)


def list_cards(tool: str, fields: tuple[str, ...] = _FIELDS) -> list[Card]:
    """In nvidia-smi's order. Its exit status is ignored, since it may list good cards beside a failed one."""
    command = [tool, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise NvidiaSmiError(f"no answer within {_TIMEOUT_SECONDS} s") from None
    except OSError as error:
        raise NvidiaSmiError(error.strerror) from None
    output = f"{done.stdout}\n{done.stderr}".strip()
    if (unknown := _UNKNOWN_FIELD.search(output)) and unknown[1] in fields[1:]:  # compute_cap, before version 510
        return list_cards(tool, tuple(field for field in fields if field != unknown[1]))

    rows = (line.split(", ", len(fields) - 1) for line in done.stdout.splitlines() if re.match(r"\d+, ", line))
    cards = [_card(dict(zip(fields, row, strict=True))) for row in rows if len(row) == len(fields)]
    for index, address, cause in dict.fromkeys(_LOST_CARD.findall(output)):
        unused = min(set(range(len(cards) + 1)) - {card.index for card in cards})  # older versions give no number
        address = _pci_address(address)
        cards.append(Card(int(index or unused), f"at {address}", pci_address=address, fault=cause.strip()))
    if not cards:
        raise NvidiaSmiError(output.partition("\n")[0] or f"it ended with status {done.returncode} and no output")
    return sorted(cards, key=lambda card: card.index)


def _card(row: dict[str, str]) -> Card:
    known = {field: value.strip() for field, value in row.items() if not _NO_VALUE.fullmatch(value.strip())}

    def number(field: str) -> str | None:
        return known[field] if re.fullmatch(r"\d+(\.\d+)*", known.get(field, "")) else None

    free, total, capability = map(number, ("memory.free", "memory.total", "compute_cap"))
    return Card(
        index=int(known["index"]),
        name=known.get("name", Card.name),
        uuid=known.get("uuid"),
        pci_address=_pci_address(known["pci.bus_id"]) if "pci.bus_id" in known else None,
        driver=number("driver_version"),
        capability=float(capability) if capability else None,
        free_bytes=int(free) << 20 if free else None,
        total_bytes=int(total) << 20 if total else None,
        has_mig=known.get("mig.mode.current") == "Enabled",
        fault=next((value.strip("[]") for value in row.values() if value in _FAULTS), None),
    )


def _pci_address(bus_id: str) -> str:
    """nvidia-smi writes the domain with eight digits, and Linux with four."""
    return re.sub(r"^0+(?=[0-9a-f]{4}:)", "", bus_id.lower())
