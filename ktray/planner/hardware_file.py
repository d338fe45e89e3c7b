"""Reads the description of a machine that is not at hand. configs/hardware has examples."""

import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ktray.errors import PlanError
from ktray.planner.hardware import Gpu, Hardware
from ktray.settings import explain_problems, parse_size

_DRIVER_SHARE = 0.02  # of a card's memory, which no program gets


def _bandwidth(text: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([GT])B/s", str(text).strip(), re.IGNORECASE)
    if not match:
        raise ValueError("it must be a rate with a unit, such as 90 GB/s")
    return float(match[1]) * {"G": 1e9, "T": 1e12}[match[2].upper()]


_Memory = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
_Bandwidth = Annotated[float, BeforeValidator(_bandwidth), Field(gt=0)]


class _Gpus(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    name: str = "GPU"
    count: int = Field(1, ge=1, le=64)
    memory: _Memory
    bandwidth: _Bandwidth | None = None


class _Machine(BaseModel):
    model_config = ConfigDict(extra="forbid")

    cores: int = Field(ge=1, le=4096)
    numa_nodes: int = Field(1, ge=1, le=64)
    memory: _Memory
    bandwidth: _Bandwidth | None = None
    pinnable_memory: _Memory | None = None
    gpus: list[_Gpus] | None = None


def read_hardware(path: Path) -> Hardware:
    try:
        content = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise PlanError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise PlanError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise PlanError(f"{path} must be a mapping with at least the keys cores and memory")
    try:
        machine = _Machine.model_validate(content)
    except ValidationError as error:
        keys = [*_Machine.model_fields, *_Gpus.model_fields]
        raise PlanError(f"{path}: {explain_problems(error, 'key', keys)}") from None

    nodes, (each, spare) = machine.numa_nodes, divmod(machine.cores, machine.numa_nodes)
    if spare:
        raise PlanError(f"{path}: {machine.cores} cores do not divide among {nodes} NUMA nodes")
    cards = [kind for kind in machine.gpus or () for _ in range(kind.count)]
    return Hardware(
        numa_nodes=tuple(tuple(range(node * each, (node + 1) * each)) for node in range(nodes)),
        memory_bytes=machine.memory,
        gpus=tuple(
            Gpu(f"GPU-{index}", card.name, int(card.memory * (1 - _DRIVER_SHARE)), card.bandwidth)
            for index, card in enumerate(cards)
        ),
        node_bandwidth=machine.bandwidth and machine.bandwidth / nodes,
        pinned_limit=machine.pinnable_memory,
    )
