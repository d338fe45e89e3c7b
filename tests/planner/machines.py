"""Made-up /sys and /proc trees that follow real machines, with stand-ins for nvidia-smi and the CUDA driver."""

import functools
import os
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from ktray.planner import nvidia_smi
from ktray.planner.hardware import probe_hardware
from ktray.settings import format_ranges, parse_cpu_list

_PATH = os.environ["PATH"]


@dataclass(frozen=True)
class Cpus:
    cores: list  # the CPUs of each
    nodes: list = ()  # as lists of CPUs, like the rest; by default there is one
    caches: list = ()
    efficiency: str = ""  # on Intel
    ratings: dict = field(default_factory=dict)  # by a file's name, the value for each list of CPUs


def _singles(cpus):
    return [(cpu,) for cpu in cpus]


def _pairs(firsts, distance):
    return [(cpu, cpu + distance) for cpu in firsts]


_CLOCK, _RATING = "cpufreq/cpuinfo_max_freq", "acpi_cppc/highest_perf"
VM = Cpus(_singles(range(16)), caches=["0-15"], ratings={"cpu_capacity": {"0-15": 1024}})
VM_WITH_A_CACHE_FOR_EACH_CORE = Cpus(_singles(range(16)), caches=[*map(str, range(16))])
CORE_I9_13900K = Cpus(
    _pairs(range(0, 16, 2), 1) + _singles(range(16, 32)),
    caches=["0-31"],
    efficiency="16-31",
    ratings={"cpu_capacity": {"0-31": 1024}, _CLOCK: {"0-7,12-15": 5500000, "8-11": 5800000, "16-31": 4300000}},
)
# Its efficiency cores lie between the performance cores, and reach nearly their clock.
CORE_ULTRA_5_245K = Cpus(
    _singles(range(14)), caches=["0-13"], efficiency="2-9", ratings={_CLOCK: {"0-1,10-13": 5200000, "2-9": 4600000}}
)
CORE_ULTRA_7_155H = Cpus(
    [(0, 5), *_pairs([1, 3, 6, 8, 10], 1), *_singles(range(12, 22))],
    caches=["0-19"],
    efficiency="12-21",
    ratings={_CLOCK: {"0,5-11": 4500000, "1-4": 4800000, "12-19": 3800000, "20-21": 2500000}},
)
RYZEN_AI_9_HX_370 = Cpus(
    _pairs(range(12), 12),
    caches=["0-3,12-15", "4-11,16-23"],
    ratings={
        _CLOCK: {"0-3,12-15": 5157895, "4-11,16-23": 3289474},
        _RATING: {"0-1,12-13": 208, "2,14": 202, "3,15": 196, "4-11,16-23": 125},
    },
)
RYZEN_AI_9_HX_370_BEFORE_LINUX_6_13 = replace(
    RYZEN_AI_9_HX_370, ratings=RYZEN_AI_9_HX_370.ratings | {_CLOCK: {"0-23": 4367000}}
)
# Its cores are of one kind, although the firmware ranks each one, and the chiplet with more cache clocks lower.
RYZEN_9_7950X3D = Cpus(
    _pairs(range(16), 16),
    caches=["0-7,16-23", "8-15,24-31"],
    ratings={
        _CLOCK: {"0-7,16-23": 5250000, "8-15,24-31": 5759000},
        _RATING: {f"{core},{core + 16}": 166 + 5 * min(core, 14) for core in range(16)},
    },
)
EPYC_7763 = Cpus(_pairs(range(64), 64), caches=[f"{c}-{c + 7},{c + 64}-{c + 71}" for c in range(0, 64, 8)])
# As Dell numbers them: the sockets take turns.
_SOCKETS = [format_ranges(range(socket, 64, 2)) for socket in range(2)]
TWO_XEON_6326 = Cpus(_pairs(range(32), 32), nodes=_SOCKETS, caches=_SOCKETS)
GB10 = Cpus(
    _singles(range(20)),
    caches=["0-9", "10-19"],
    ratings={"cpu_capacity": {"0-4": 718, "5-9": 997, "10-14": 731, "15-18": 1017, "19": 1024}},
)

# Cards, by nvidia-smi's fields. A string in place of a card is printed as it is.
RTX_3090 = {"name": "NVIDIA GeForce RTX 3090", "compute_cap": 8.6, "memory.total": 24576, "memory.free": 24000}
TESLA_P40 = RTX_3090 | {"name": "Tesla P40", "compute_cap": 6.1}
GB10_GPU = {"name": "NVIDIA GB10", "compute_cap": 12.1}

_NVIDIA_SMI = """import sys
fields = sys.argv[1].partition("=")[2].split(",")
if {unknown_field!r} in fields:
    print('Field "{unknown_field}" is not a valid field to query.')
    sys.exit(2)
for index, card in enumerate({cards!r}):
    if isinstance(card, dict):
        defaults = dict(index=index, uuid=f"GPU-{{index}}", driver_version="580.65.06", pstate="P8")
        card = defaults | {{"pci.bus_id": f"00000000:{{0xA1 + index:X}}:00.0"}} | card
        card = ", ".join(str(card.get(field, "[N/A]")) for field in fields)
    print(card)
sys.exit({status})
"""
_LIBCUDA = """#include <stdlib.h>
#include <string.h>
static long setting(const char *name) { return atol(getenv(name)); }
int cuInit(unsigned flags) { return strcmp(getenv("CUDA_VISIBLE_DEVICES"), getenv("stand_in_selector")) ? 100 : 0; }
int cuGetErrorName(int status, const char **name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDriverGetVersion(int *version) { *version = setting("stand_in_version"); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Named by CUDA", size); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, 0xab, 16); return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = context; return 0; }
int cuCtxSetCurrent(void *context) { return context ? 0 : 201; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 19ul << 30, *total = 20ul << 30; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 18 ? setting("stand_in_integrated") : attribute == 75 ? setting("stand_in_major") : 0;
  return 0;
}
"""
CUDA_UUID = "abababab-abab-abab-abab-abababababab"


def write_program(path, program):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!{sys.executable} -S\n{program}\n")
    path.chmod(0o755)


def write_nvidia_smi(path, cards, status=0, unknown_field=""):
    write_program(path, _NVIDIA_SMI.format(cards=cards, status=status, unknown_field=unknown_field))


@functools.cache
def _libcuda(parent):
    (folder := parent / "stand-in-cuda").mkdir(exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=_LIBCUDA, text=True, check=True, env={"PATH": _PATH})
    return folder


class Machine:
    """It starts with 256 GiB of memory, of which 240 are available, and with no GPU. Its /bin is all of PATH."""

    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch = root, monkeypatch
        monkeypatch.setenv("PATH", str(root / "bin"))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(nvidia_smi, "_WSL_TOOL", str(root / "usr/lib/wsl/lib/nvidia-smi"))
        sizes = {"MemTotal": 256, "MemFree": 200, "MemAvailable": 240, "Buffers": 0, "Cached": 40, "Shmem": 0}
        sizes |= {"Active": 20, "Inactive": 20}
        self.write({"proc/meminfo": "\n".join(f"{name}: {size << 20} kB" for name, size in sizes.items())})
        (root / "dev/shm").mkdir(parents=True)

    def probe(self):
        with self._monkeypatch.context() as patch:
            patch.setattr(psutil, "PROCFS_PATH", str(self.root / "proc"))
            return probe_hardware(self.root)

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(f"{text}\n")
        return self

    def with_cpus(self, cpus, allowed=None):
        every, files = sorted(cpu for core in cpus.cores for cpu in core), {}
        self._monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or every))
        for core in cpus.cores:
            for cpu in core:
                own = format_ranges(core)
                files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": own, f"cpu/cpu{cpu}/cache/index2/level": 2}
                files[f"cpu/cpu{cpu}/cache/index2/shared_cpu_list"] = own
        for group in cpus.caches:
            for cpu in parse_cpu_list(group):
                files |= {f"cpu/cpu{cpu}/cache/index3/level": 3, f"cpu/cpu{cpu}/cache/index3/shared_cpu_list": group}
        for name, values in cpus.ratings.items():
            files |= {f"cpu/cpu{cpu}/{name}": value for group, value in values.items() for cpu in parse_cpu_list(group)}
        for node, group in enumerate(cpus.nodes or [format_ranges(every)]):
            memory = f"Node {node} MemTotal: {128 << 20} kB"
            files |= {f"node/node{node}/cpulist": group, f"node/node{node}/meminfo": memory}
        if cpus.efficiency:
            self.write({"sys/devices/cpu_atom/cpus": cpus.efficiency})
        return self.write({f"sys/devices/system/{name}": text for name, text in files.items()})

    def in_cgroup(self, own, groups):
        """Of version 2. `groups` has the files of each, by its path."""
        mount = "35 24 0:30 / /sys/fs/cgroup rw,nosuid,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate"
        self.write({"proc/self/cgroup": f"0::{own}", "proc/self/mountinfo": mount})
        for path, files in groups.items():
            self.write({f"sys/fs/cgroup{path}/{name}": text for name, text in files.items()})
        return self

    def add_pci(self, address, vendor, kind="0x030000", driver=None, **files):
        device = Path("sys/bus/pci/devices", address)
        self.write({device / name: text for name, text in ({"vendor": vendor, "class": kind} | files).items()})
        if driver:
            (self.root / device / "driver").symlink_to(f"../../drivers/{driver}")
        return self

    def add_nvidia(self, *cards, numa_nodes=(), **behaviour):
        """Until `add_cuda`, CUDA opens none of them."""
        write_nvidia_smi(self.root / "bin/nvidia-smi", cards, **behaviour)
        for index, node in enumerate(numa_nodes):
            self.add_pci(f"0000:{0xA1 + index:x}:00.0", "0x10de", driver="nvidia", numa_node=node)
        return self.add_cuda("none")

    def add_cuda(self, selector, version=13000, integrated=0, major=9):
        """CUDA opens a device with 19 of 20 GiB free, if CUDA_VISIBLE_DEVICES is `selector`."""
        self._monkeypatch.setenv("LD_LIBRARY_PATH", str(_libcuda(self.root.parent)), prepend=os.pathsep)
        for name, value in {"selector": selector, "version": version, "integrated": integrated, "major": major}.items():
            self._monkeypatch.setenv(f"stand_in_{name}", str(value))
        return self
