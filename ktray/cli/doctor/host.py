"""Checks of the processor, the memory and the operating system. `root` is where /sys, /proc and /dev are."""

import platform
import resource
import shutil
from pathlib import Path

from ktray import _native
from ktray.cli.doctor.finding import Finding
from ktray.errors import format_bytes
from ktray.experts.bandwidth import measure_bandwidth
from ktray.experts.numa import may_migrate
from ktray.planner.cores import choose_cpus
from ktray.planner.hardware import Hardware
from ktray.settings import format_ranges

_ENOUGH_SHARED_MEMORY = 2 << 30  # for DeepSeek's mailboxes to two shards, with long chunks
_SLOW_MEMORY = 20e9  # less than one channel of DDR4-3200
_CORES_TO_FILL_A_CHANNEL = 8


def check_instruction_sets() -> Finding:
    topic, supported = "instruction sets", _native.supported_isas()
    try:
        current = _native.current_isa()
    except Exception as error:
        return Finding(topic, str(error), "error", "Unset KTRAY_CPU_ISA.")
    found = f"{', '.join(supported)}; using {current}"
    if current != supported[-1]:
        return Finding(topic, found, "warning", f"Unset KTRAY_CPU_ISA to use {supported[-1]}, which is faster.")
    if current == "portable":
        remedy = (
            "Experts run several times slower without AVX2. In a virtual machine, pass the host's CPU type through."
        )
        return Finding(topic, f"{found} on {platform.machine()}", "warning", remedy)
    return Finding(topic, found)


def check_cores(hardware: Hardware, root: Path) -> Finding:
    allowed, quota = len(hardware.cpus), hardware.cpu_quota
    cores = allowed - len(hardware.second_threads)
    present = max(allowed, len(list(root.glob("sys/devices/system/cpu/cpu[0-9]*"))))
    found = f"{allowed} of {present} CPUs allowed, on {cores} cores"
    if hardware.slower_cpus:
        found += f", the fastest with CPUs {format_ranges(hardware.cpus.difference(*hardware.slower_cpus))}"
    found += f"; a quota of {quota}" if quota else "; no quota"
    if quota and quota < cores:
        remedy = (
            f"The quota holds ktray to {quota} threads. Raise it (docker run --cpus, limits.cpu on Kubernetes, or "
            "systemd's CPUQuota), or give the container whole cores with --cpuset-cpus."
        )
        return Finding("cores", found, "warning", remedy)
    return Finding("cores", found)


def check_numa(hardware: Hardware) -> Finding:
    sizes = hardware.node_bytes
    nodes = [f"CPUs {format_ranges(cpus)}" for cpus in hardware.numa_nodes]
    if sizes:
        nodes = [f"{node} with {format_bytes(size)}" for node, size in zip(nodes, sizes, strict=True)]
    found = f"{'; '.join(nodes)}; ktray may use {format_bytes(hardware.memory_bytes)}"
    if sizes and min(sizes) < 0.75 * max(sizes):
        large = [cpus for cpus, size in zip(hardware.numa_nodes, sizes, strict=True) if size >= 0.75 * max(sizes)]
        remedy = (
            "Each node gets an equal share of the experts, and what it cannot hold is slower to read. Give the nodes "
            f"equal memory, or use only the large ones with --numa-nodes '{';'.join(map(format_ranges, large))}'."
        )
        return Finding("NUMA nodes", found, "warning", remedy)
    return Finding("NUMA nodes", found)


def check_page_placement(hardware: Hardware) -> list[Finding]:
    """It matters only with several NUMA nodes."""
    if len(hardware.numa_nodes) == 1:
        return []
    if may_migrate():
        return [Finding("page placement", "mbind is allowed")]
    remedy = "If the page cache is full, experts may land on the wrong node. Use docker run --cap-add SYS_NICE."
    return [Finding("page placement", "mbind is denied", "warning", remedy)]


def host_bandwidth(hardware: Hardware) -> float:
    """By one thread for each allowed core, within the quota."""
    cores = [tuple(cpu for cpu in node if cpu not in hardware.second_threads) for node in hardware.numa_nodes]
    nodes = choose_cpus(hardware, cores, hardware.cpu_quota or len(hardware.cpus))
    return measure_bandwidth(nodes, (hardware.available_bytes or hardware.memory_bytes) // 4)


def check_bandwidth(hardware: Hardware, bandwidth: float) -> Finding:
    found = f"{bandwidth / 1e9:.1f} GB/s read"
    cores = len(hardware.cpus - hardware.second_threads)
    if bandwidth < _SLOW_MEMORY and min(cores, hardware.cpu_quota or cores) >= _CORES_TO_FILL_A_CHANNEL:
        remedy = (
            "Decode speed follows this figure. Stop other work and measure again; then check that every memory "
            "channel has a module, at its rated speed (sudo dmidecode -t memory)."
        )
        return Finding("memory bandwidth", found, "warning", remedy)
    return Finding("memory bandwidth", found)


def check_shared_memory(root: Path) -> Finding:
    remedy = (
        "Large models then get smaller chunks, or Ray keeps its objects in a file, and both are slower. Use docker run "
        "--shm-size 4g, an emptyDir with `medium: Memory` on Kubernetes, or mount -o remount,size=4G /dev/shm."
    )
    try:
        usage = shutil.disk_usage(root / "dev/shm")
    except OSError as error:
        return Finding("shared memory", f"/dev/shm: {error.strerror}", "warning", remedy)
    found = f"{format_bytes(usage.free)} of {format_bytes(usage.total)} free in /dev/shm"
    if usage.free < _ENOUGH_SHARED_MEMORY:
        return Finding("shared memory", found, "warning", remedy)
    return Finding("shared memory", found)


def check_locked_memory(has_gpu: bool) -> Finding:
    """No more than advice, since mailboxes and experts are pinned by NVIDIA's driver, which seldom heeds the limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("locked memory", "no limit")
    remedy = "If pinning mailboxes or experts fails, try ulimit -l unlimited, or docker run --ulimit memlock=-1."
    return Finding("locked memory", f"limited to {format_bytes(limit)}", remedy=remedy if has_gpu else None)


def check_wsl(hardware: Hardware, root: Path) -> Finding:
    file = root / "proc/sys/kernel/osrelease"
    release = file.read_text().strip() if file.exists() else ""
    if release.endswith("-Microsoft"):
        remedy = "WSL1 has no GPU. In Windows, run wsl --set-version DISTRIBUTION 2."
        return Finding("WSL2", f"WSL1, kernel {release}", "warning", remedy)
    if "microsoft" not in release.lower():
        return Finding("WSL2", "no")
    remedy = (
        "Windows gives WSL2 half of its memory, unless `memory=` under [wsl2] in %UserProfile%\\.wslconfig says more; "
        "run wsl --shutdown after changing it. Keep models off /mnt/c, which is slow to read."
    )
    return Finding("WSL2", f"yes, with {format_bytes(hardware.memory_bytes)} of memory", "warning", remedy)
