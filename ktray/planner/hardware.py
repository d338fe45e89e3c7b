"""What a machine offers to this process."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from ktray.experts.numa import node_cpus, node_memory
from ktray.experts.sysfs import read_text
from ktray.planner import cgroup, cpu_topology
from ktray.planner.gpu import Gpu
from ktray.planner.gpu_probe import survey_gpus

Role = Literal["any", "stages", "experts"]  # what a host of a cluster may run

# Of unified memory, the host keeps a share of what is available for Ray and ktray's processes, and at least so much.
_HOST_SHARE, _LEAST_HOST_BYTES = 1 / 16, 4 << 30


@dataclass(frozen=True)
class Network:
    """A host's link to the others, as far as it is known."""

    round_trip: float | None = None  # seconds
    bandwidth: float | None = None  # bytes per second


@dataclass(frozen=True)
class Hardware:
    numa_nodes: tuple[tuple[int, ...], ...]  # the allowed CPUs of each node that has any
    memory_bytes: int  # without what a GPU with unified memory gets of it
    gpus: tuple[Gpu, ...] = ()  # usable or not
    gpu_notes: tuple[str, ...] = ()  # why other GPUs, which nvidia-smi does not list, cannot be used
    gpu_driver: str | None = None  # its version
    second_threads: frozenset[int] = frozenset()  # CPUs that share a core with a lower allowed one
    siblings: frozenset[tuple[int, ...]] = frozenset()  # the CPUs of each core that has several, allowed or not
    cache_groups: frozenset[tuple[int, ...]] = frozenset()  # the CPUs of each L3 cache, allowed or not
    slower_cpus: tuple[frozenset[int], ...] = ()  # of each kind of core but the fastest, with the slowest last
    cpu_quota: int | None = None  # in whole CPUs
    core_share: int | None = None  # the physical cores for one replica, if several share the host
    owns_cpus: bool = True  # unlike a container that has only a quota on them
    taken_cpus: frozenset[int] = frozenset()  # that other deployments have pinned threads to
    node_ids: tuple[int, ...] = ()  # Linux's number for each of `numa_nodes`, if known
    node_bytes: tuple[int, ...] = ()  # the memory of each of `numa_nodes`, if known
    node_bandwidth: float | None = None  # bytes per second
    pinned_limit: int | None = None
    available_bytes: int | None = None  # what other programs leave
    shm_bytes: int | None = None  # free in /dev/shm, if known
    object_store_bytes: int | None = None  # if Ray is running already
    object_store_on_disk: bool = False  # likewise
    name: str = ""  # in a cluster
    role: Role = "any"
    network: Network = Network()

    @property
    def cpus(self) -> frozenset[int]:
        return frozenset(cpu for node in self.numa_nodes for cpu in node)

    @property
    def free_cpus(self) -> frozenset[int]:
        """Those on cores where nothing is taken."""
        busy = (core for core in self.siblings if not self.taken_cpus.isdisjoint(core))
        return self.cpus.difference(self.taken_cpus, *busy)

    @property
    def nodes_by_id(self) -> dict[int, tuple[int, ...]]:
        return dict(zip(self.node_ids or range(len(self.numa_nodes)), self.numa_nodes, strict=True))

    @property
    def usable_gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.is_supported)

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

    def slowness(self, cpu: int) -> int:
        """0 for the fastest kind of core, 1 for the next, and so on."""
        return next((rank for rank, kind in enumerate(self.slower_cpus, 1) if cpu in kind), 0)

    def without_gpus(self) -> "Hardware":
        """For a deployment that uses none. The host gets back the RAM that was set aside for a GPU."""
        unified = sum(gpu.free_bytes for gpu in self.usable_gpus if gpu.has_unified_memory)
        available = self.available_bytes and self.available_bytes + unified
        return replace(self, gpus=(), gpu_notes=(), memory_bytes=self.memory_bytes + unified, available_bytes=available)


def probe_hardware(root: Path = Path("/")) -> Hardware:
    """`root` is where /sys, /proc and /dev are. It opens no CUDA context in this process."""
    allowed = os.sched_getaffinity(0)
    nodes = {node: own for node, cpus in node_cpus(root).items() if (own := tuple(sorted(allowed.intersection(cpus))))}
    sizes = [node_memory(node, root).get("MemTotal") for node in nodes]
    siblings, quota, survey = cpu_topology.cores_with_siblings(root), cgroup.cpu_quota(root), survey_gpus(root)

    ram, limits = psutil.virtual_memory(), [*cgroup.memory_limits(root)]
    memory = min([ram.total, *(limit.total_bytes for limit in limits)])
    available = max(1, min([ram.available, *(limit.available_bytes for limit in limits)]))
    # CUDA's own figure for free unified memory leaves out the page cache, which Linux gives up when it is needed.
    unified = max(0, available - max(_LEAST_HOST_BYTES, int(_HOST_SHARE * available)))
    gpus = tuple(replace(gpu, free_bytes=unified) if gpu.has_unified_memory else gpu for gpu in survey.gpus)
    for_gpu = unified * any(gpu.has_unified_memory and gpu.is_supported for gpu in gpus)
    is_wsl = "microsoft" in read_text(root / "proc/sys/kernel/osrelease").lower()
    return Hardware(
        numa_nodes=tuple(nodes.values()) or (tuple(sorted(allowed)),),
        memory_bytes=memory - for_gpu,
        gpus=gpus,
        gpu_notes=survey.notes,
        gpu_driver=survey.driver,
        second_threads=frozenset(cpu for core in siblings for cpu in sorted(allowed.intersection(core))[1:]),
        siblings=siblings,
        cache_groups=cpu_topology.cache_groups(root),
        slower_cpus=cpu_topology.slower_cpus(root, allowed),
        cpu_quota=quota,
        owns_cpus=not quota or quota >= len(allowed),
        node_ids=tuple(nodes),
        node_bytes=() if None in sizes else tuple(size or 0 for size in sizes),
        pinned_limit=memory // 2 if is_wsl else None,  # what WSL2 allows
        available_bytes=available - for_gpu,
        shm_bytes=free_shm_bytes(root),
    )


def probe_gpus() -> tuple[Gpu, ...]:
    return probe_hardware().gpus


def free_shm_bytes(root: Path = Path("/")) -> int:
    try:
        return shutil.disk_usage(root / "dev/shm").free
    except OSError:
        return 0
