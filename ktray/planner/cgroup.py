"""The limits that control groups put on this process: a container's, a systemd slice's or a Slurm job's.

A limit on any group between the process's own and the root applies, so the tightest one counts.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ktray.experts.sysfs import read_fields, read_number, read_text


class MemoryLimit(NamedTuple):
    total_bytes: int
    available_bytes: int  # what the group's processes leave; files count as free, also in tmpfs, where the model may be


def memory_limits(root: Path) -> Iterator[MemoryLimit]:
    """One for each group that has a limit. Above memory.high nothing is killed, but everything slows to a crawl."""
    for group in _groups(root, "memory"):
        stat = read_fields(group / "memory.stat")
        limits = [read_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        limits.append(stat.get("hierarchical_memory_limit"))  # in version 1, also of the groups that a container hides
        if limit := min(filter(None, limits), default=None):
            yield MemoryLimit(limit, limit - stat.get("anon", stat.get("total_rss", 0)))


def cpu_quota(root: Path) -> int | None:
    """In whole CPUs, and at least one."""
    quotas = []
    for group in _groups(root, "cpu"):
        version_1 = [read_text(group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        match read_text(group / "cpu.max").split() or version_1:
            case [quota, period] if quota.isdecimal() and period.isdecimal():
                quotas.append(max(1, int(quota) // int(period)))
    return min(quotas, default=None)


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of those above it, in both versions of cgroups."""
    own: dict[str, PurePosixPath] = {}  # by controller; version 2 has one group for all, listed without a name
    for controllers, path in re.findall(r"^\d+:(.*?):(.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE):
        own |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for top, mount_point, kind, options in re.findall(mounts, read_text(root / "proc/self/mountinfo"), re.MULTILINE):
        if kind == "cgroup" and controller not in options.split(","):
            continue
        # A container without a cgroup namespace sees the whole path of its group, but has only that group mounted.
        group, top = own.get(controller if kind == "cgroup" else "", PurePosixPath("/")), _unescape(top)
        below = group.relative_to(top) if group.is_relative_to(top) and ".." not in group.parts else PurePosixPath()
        for level in (below, *below.parents):
            yield root / _unescape(mount_point).lstrip("/") / level


def _unescape(path: str) -> str:
    """In mountinfo, spaces and backslashes are written in octal. systemd's names often have backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
