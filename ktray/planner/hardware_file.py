"""Reads the description of a machine or a cluster that is not at hand. configs/hardware has examples."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ktray.errors import PlanError
from ktray.planner.cluster import Cluster
from ktray.planner.gpu import Gpu, capability_problem, driver_problem
from ktray.planner.gpu_names import problem_by_name
from ktray.planner.hardware import Hardware, Network, Role
from ktray.planner.yaml_file import read_yaml
from ktray.settings import explain_problems, parse_size

_DRIVER_SHARE = 0.02  # of a card's memory, which no program gets
_MOST_NODES = 64


def _bandwidth(text: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([GT])B/s", str(text).strip(), re.IGNORECASE)
    if not match:
        raise ValueError("it must be a rate with a unit, such as 90 GB/s")
    return float(match[1]) * {"G": 1e9, "T": 1e12}[match[2].upper()]


def _link_rate(text: Any) -> float:
    """Networks are sold in bits, so here the case of the B matters."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([MG])(B/s|bit/s|b/s|bps)", str(text).strip())
    if not match:
        raise ValueError("it must be a rate with a unit, such as 25 Gbit/s or 3 GB/s")
    return float(match[1]) * {"M": 1e6, "G": 1e9}[match[2]] / (1 if match[3] == "B/s" else 8)


def _seconds(text: Any) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(ms|us|µs)", str(text).strip())
    if not match:
        raise ValueError("it must be a time with a unit, such as 0.2 ms or 50 us")
    return float(match[1]) * (1e-3 if match[2] == "ms" else 1e-6)


def _driver_version(text: Any) -> str:
    if not re.fullmatch(r"\d{3,4}(\.\d+)*", str(text).strip()):
        raise ValueError("it must be the version of NVIDIA's driver as nvidia-smi shows it, such as 580.65.06")
    return str(text).strip()


_Memory = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
_Bandwidth = Annotated[float, BeforeValidator(_bandwidth), Field(gt=0)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class _Gpus(_Section):
    name: str = "GPU"
    count: int = Field(1, ge=1, le=64)
    memory: _Memory
    bandwidth: _Bandwidth | None = None
    compute_capability: float | None = Field(None, ge=1, lt=30)  # which refuses 61 and 86, written without the point


class _Machine(_Section):
    cores: int = Field(ge=1, le=4096)
    numa_nodes: int = Field(1, ge=1, le=64)
    memory: _Memory
    bandwidth: _Bandwidth | None = None
    pinnable_memory: _Memory | None = None
    gpus: list[_Gpus] | None = None
    driver: Annotated[str, BeforeValidator(_driver_version)] | None = None


class _Nodes(_Machine):
    name: str = Field("node", min_length=1)
    count: int = Field(1, ge=1, le=_MOST_NODES)
    role: Role = "any"


class _Network(_Section):
    latency: Annotated[float, BeforeValidator(_seconds)] | None = None
    bandwidth: Annotated[float, BeforeValidator(_link_rate), Field(gt=0)] | None = None


class _Cluster(_Section):
    nodes: list[_Nodes] = Field(min_length=1)
    network: _Network | None = None


def read_hardware(path: Path) -> Cluster:
    content, _, hint = read_yaml(path, "hardware file")
    if not isinstance(content, dict):
        raise PlanError(f"{path} must be a mapping with at least the keys cores and memory, or with nodes{hint}")
    try:
        if "nodes" in content:
            return _cluster(_Cluster.model_validate(content), path)
        return Cluster([_host(_Machine.model_validate(content), itertools.count(), path)])
    except ValidationError as error:
        sections = (_Cluster, _Nodes, _Network, _Gpus) if "nodes" in content else (_Machine, _Gpus, _Cluster)
        keys = [key for section in sections for key in section.model_fields]
        unknown = {str(problem["loc"][-1]) for problem in error.errors() if problem["type"] == "extra_forbidden"}
        if misplaced := unknown.intersection(content, keys):
            in_gpus = "nodes" not in content and misplaced <= _Gpus.model_fields.keys()
            hint += "; indent it under gpus" if in_gpus else "; a cluster has only nodes and network at the top"
        raise PlanError(f"{path}: {explain_problems(error, 'key', [*set(keys) - unknown])}{hint}") from None


def _cluster(described: _Cluster, path: Path) -> Cluster:
    """Entries that stand for several nodes, or that share a name, get numbers."""
    every = [node for node in described.nodes for _ in range(node.count)]
    if len(every) > _MOST_NODES:
        raise PlanError(f"{path} has {len(every)} nodes, and a plan can have at most {_MOST_NODES}")
    given = [node.name for node in every]
    names = [f"{name}-{given[:i].count(name)}" if given.count(name) > 1 else name for i, name in enumerate(given)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise PlanError(f"{path}: two nodes are named {repeated[0]!r}; rename one")
    link, numbers = described.network or _Network(), itertools.count()
    return Cluster(
        replace(_host(node, numbers, path), name=name, role=node.role, network=Network(link.latency, link.bandwidth))
        for node, name in zip(every, names, strict=True)
    )


def _host(machine: _Machine, gpu_numbers: Iterator[int], path: Path) -> Hardware:
    nodes, (each, spare) = machine.numa_nodes, divmod(machine.cores, machine.numa_nodes)
    if spare:
        raise PlanError(f"{path}: {machine.cores} cores do not divide among {nodes} NUMA nodes")
    cards = [kind for kind in machine.gpus or () for _ in range(kind.count)]
    return Hardware(
        numa_nodes=tuple(tuple(range(node * each, (node + 1) * each)) for node in range(nodes)),
        memory_bytes=machine.memory,
        gpus=tuple(_gpu(card, next(gpu_numbers), machine.driver) for card in cards),
        node_bandwidth=machine.bandwidth and machine.bandwidth / nodes,
        pinned_limit=machine.pinnable_memory,
    )


def _gpu(card: _Gpus, number: int, driver: str | None) -> Gpu:
    capability = card.compute_capability
    problem = (capability_problem(capability) if capability else problem_by_name(card.name)) or driver_problem(driver)
    free_bytes = int(card.memory * (1 - _DRIVER_SHARE))
    return Gpu(f"GPU-{number}", card.name, free_bytes, card.bandwidth, capability, card.memory, problem=problem)
