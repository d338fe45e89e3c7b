"""What this machine offers to this process. Opens no CUDA context."""

import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ktray.settings import parse_cpu_list

OLDEST_CAPABILITY = 8.0  # the RTX 30 series and the A100

Role = Literal["any", "stages", "experts"]  # what a host of a cluster may run


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    free_bytes: int
    bandwidth: float | None = None  # bytes per second
    capability: float = OLDEST_CAPABILITY

    @property
    def is_supported(self) -> bool:
        return self.capability >= OLDEST_CAPABILITY


@dataclass(frozen=True)
class Network:
    """A host's link to the others, as far as it is known."""

    round_trip: float | None = None  # seconds
    bandwidth: float | None = None  # bytes per second


@dataclass(frozen=True)
class Hardware:
    numa_nodes: tuple[tuple[int, ...], ...]  # the allowed CPUs of each node that has any
    memory_bytes: int
    gpus: tuple[Gpu, ...] = ()
    second_threads: frozenset[int] = frozenset()  # CPUs that share a core with a lower allowed one
    cpu_quota: int | None = None  # in whole CPUs
    node_bytes: tuple[int, ...] = ()  # the memory of each of `numa_nodes`, if known
    node_bandwidth: float | None = None  # bytes per second
    pinned_limit: int | None = None
    available_bytes: int | None = None  # what other programs leave
    object_store_bytes: int | None = None  # if Ray is running already
    name: str = ""  # in a cluster
    role: Role = "any"
    taken_cpus: frozenset[int] = frozenset()  # that other deployments have pinned threads to
    siblings: frozenset[tuple[int, ...]] = frozenset()  # the CPUs of each core that has several, allowed or not
    network: Network = Network()
    owns_cpus: bool = True  # unlike a container that has only a quota on them

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for node in self.numa_nodes for cpu in node)

    @property
    def free_cpus(self) -> frozenset[int]:
        """Those on cores where nothing is taken."""
        busy = (core for core in self.siblings if not self.taken_cpus.isdisjoint(core))
        return self.cpus.difference(self.taken_cpus, *busy)

    @property
    def runs_stages(self) -> bool:
        return self.role != "experts"

    @property
    def holds_experts(self) -> bool:
        return self.role != "stages"

    @property
    def pinnable_bytes(self) -> int:
        return self.pinned_limit or self.memory_bytes

    def node_of(self, cpu: int) -> int:
        return next(index for index, node in enumerate(self.numa_nodes) if cpu in node)

    def node_capacity(self, node: int) -> int:
        if self.node_bytes:
            return min(self.node_bytes[node], self.memory_bytes)
        return self.memory_bytes // len(self.numa_nodes)


def probe_hardware(sys: Path = Path("/sys")) -> Hardware:
    allowed = os.sched_getaffinity(0)

    def allowed_in(file: Path) -> tuple[int, ...]:
        return tuple(cpu for cpu in parse_cpu_list(_read(file)) if cpu in allowed)

    folders = {allowed_in(file): file.parent for file in sys.glob("devices/system/node/node*/cpulist")}
    nodes = sorted(filter(None, folders))
    totals = [re.search(r"MemTotal:\s*(\d+) kB", _read(folders[node] / "meminfo")) for node in nodes]
    cores = {parse_cpu_list(_read(file)) for file in sys.glob("devices/system/cpu/cpu*/topology/thread_siblings_list")}
    memory, quota = _memory_limit(sys / "fs/cgroup"), _cpu_quota(sys / "fs/cgroup")
    return Hardware(
        numa_nodes=tuple(nodes) or (tuple(sorted(allowed)),),
        memory_bytes=memory,
        gpus=probe_gpus(),
        second_threads=frozenset(cpu for core in cores for cpu in sorted(allowed.intersection(core))[1:]),
        cpu_quota=quota,
        node_bytes=tuple(int(total[1]) << 10 for total in totals if total) if all(totals) else (),
        pinned_limit=memory // 2 if "microsoft" in os.uname().release.lower() else None,  # what WSL2 allows
        available_bytes=psutil.virtual_memory().available,
        siblings=frozenset(core for core in cores if len(core) > 1),
        owns_cpus=not quota or quota >= len(allowed),
    )


def find_nvidia_smi() -> str | None:
    return shutil.which("nvidia-smi") or shutil.which("/usr/lib/wsl/lib/nvidia-smi")


def probe_gpus() -> tuple[Gpu, ...]:
    """Those in CUDA_VISIBLE_DEVICES. Ray shuffles that for its workers, so the order is nvidia-smi's."""
    tool = find_nvidia_smi()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not tool or visible == "":
        return ()
    command = [tool, "--query-gpu=index,uuid,memory.free,compute_cap,name", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        rows = [line.split(", ", 4) for line in lines]
        gpus = {index: Gpu(uuid, name, int(free) << 20, None, float(level)) for index, uuid, free, level, name in rows}
    except (subprocess.SubprocessError, OSError, ValueError):  # the tool is there, but no working driver
        return ()
    names = [*gpus] if visible is None else [name.strip() for name in visible.split(",") if name.strip()]
    return tuple(gpu for index, gpu in gpus.items() if index in names or gpu.uuid.startswith(tuple(names)))


def _memory_limit(cgroup: Path) -> int:
    limits = [_read(cgroup / name) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _cpu_quota(cgroup: Path) -> int | None:
    quota, _, period = _read(cgroup / "cpu.max").partition(" ")
    if not quota:
        quota, period = _read(cgroup / "cpu/cpu.cfs_quota_us"), _read(cgroup / "cpu/cpu.cfs_period_us")
    return max(1, math.floor(int(quota) / int(period))) if quota.isdigit() and period.isdigit() else None


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
