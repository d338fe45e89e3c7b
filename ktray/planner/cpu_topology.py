"""Reads from /sys which CPUs share a core or a cache, and which are the fast ones."""

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path

from ktray.experts.sysfs import read_number, read_text
from ktray.settings import parse_cpu_list

_CPUS = "sys/devices/system/cpu"
# Arm's big.LITTLE parts state a capacity. AMD's dense cores are known by their clock, or before Linux 6.13, which
# gave all cores the same clock, by the firmware's rating.
_SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq", "acpi_cppc/highest_perf")
# Cores of one kind differ by a few percent, as some are binned to boost higher. A larger step begins another kind.
_SAME_KIND = 0.85


def cores_with_siblings(root: Path) -> frozenset[tuple[int, ...]]:
    """The CPUs of each core that has several."""
    files = root.glob(f"{_CPUS}/cpu*/topology/thread_siblings_list")
    return frozenset(core for file in files if len(core := parse_cpu_list(read_text(file))) > 1)


def cache_groups(root: Path) -> frozenset[tuple[int, ...]]:
    """The CPUs that share each L3 cache. On AMD, such a group also shares one link to memory."""
    caches = (cache for cache in root.glob(f"{_CPUS}/cpu*/cache/index*") if read_number(cache / "level") == 3)
    return frozenset(filter(None, (parse_cpu_list(read_text(cache / "shared_cpu_list")) for cache in caches)))


def slower_cpus(root: Path, cpus: Collection[int]) -> tuple[frozenset[int], ...]:
    """Those that are not of the fastest kind among `cpus`, kind by kind, with the slowest last."""
    # Intel's efficiency cores are listed by name, since their clock may be close to the performance cores'.
    lists = (read_text(root / "sys/devices" / kind / "cpus") for kind in ("cpu_atom", "cpu_lowpower"))
    efficiency_cpus = parse_cpu_list(",".join(lists))
    ratings = ({cpu: read_number(root / _CPUS / f"cpu{cpu}" / name) or 0 for cpu in cpus} for name in _SPEED_FILES)
    tiers = next(filter(None, map(_speed_tiers, ratings)), {})
    kinds = {cpu: (cpu in efficiency_cpus, tiers.get(cpu, 0)) for cpu in cpus}
    return tuple(frozenset(cpu for cpu in cpus if kinds[cpu] == kind) for kind in sorted(set(kinds.values()))[1:])


def _speed_tiers(ratings: Mapping[int, int]) -> dict[int, int]:
    """For each CPU, how many kinds are faster. Empty if the ratings are incomplete or tell no kinds apart."""
    levels = sorted(set(ratings.values()), reverse=True)
    steps = [lower for higher, lower in itertools.pairwise(levels) if lower < _SAME_KIND * higher]
    if not steps or 0 in levels:
        return {}
    return {cpu: sum(rating <= step for step in steps) for cpu, rating in ratings.items()}
