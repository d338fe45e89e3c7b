"""Gets a shard's weights onto its own NUMA node, and tells how many of them are elsewhere.

Linux puts a page on the node of the thread that first touches it, but only while that node has free memory. If the
page cache fills the node, Linux takes another node's memory and leaves the cache alone. A binding policy would make
it evict the cache, but also kill the process once the node is really full. So pages are touched without a policy, and
those that missed are migrated. Migration evicts the cache as well, and when it finds no room it merely fails.
"""

import bisect
import contextlib
import ctypes
import mmap
import os
import platform
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from numpy.lib.array_utils import byte_bounds

from ktray.errors import format_bytes
from ktray.experts.sysfs import read_fields, read_text
from ktray.settings import parse_cpu_list
from ktray.weights.mapped import MappedFile
from ktray.weights.weight import Weight

_NODES = "sys/devices/system/node"
_SYS_MBIND = {"x86_64": 237, "aarch64": 235}.get(platform.machine(), -1)
_MPOL_DEFAULT, _MPOL_BIND, _MPOL_MF_MOVE = 0, 2, 2
_RESERVED_SHARE = 0.02  # of a node's memory; Linux turns to another node before a node's free memory is used up
_TOLERATED_SHARE = 0.02  # of a shard's weights on other nodes


def node_cpus(root: Path = Path("/")) -> dict[int, tuple[int, ...]]:
    """By the node's number, in order."""
    folders = sorted((int(folder.name.removeprefix("node")), folder) for folder in root.glob(f"{_NODES}/node[0-9]*"))
    return {node: parse_cpu_list(read_text(folder / "cpulist")) for node, folder in folders}


def node_memory(node: int, root: Path = Path("/")) -> dict[str, int]:
    """The fields of its meminfo, in bytes."""
    return read_fields(root / _NODES / f"node{node}/meminfo")


def home_node(cpus: Collection[int], root: Path = Path("/")) -> int | None:
    """The node that has all of `cpus`. None if there is no such node, or no other node that a page could land on."""
    nodes = node_cpus(root)
    return next((node for node, own in nodes.items() if set(own).issuperset(cpus)), None) if len(nodes) > 1 else None


def may_migrate() -> bool:
    """A container's default seccomp profile denies `mbind`, unless the container has CAP_SYS_NICE."""
    return _mbind(0, 0, _MPOL_DEFAULT)


class NodePlacement:
    """Call `make_room` before each batch of weights is read, and `migrate` once the batch is in memory."""

    def __init__(self, node: int, root: Path = Path("/")) -> None:
        self._node, self._root = node, root
        self._may_migrate = may_migrate()
        self._has_dropped_cache = self._was_full = False
        self._addresses: list[int] = []

    def make_room(self, weights: Sequence[Weight]) -> None:
        """Where pages cannot be migrated, it drops the only cache that any user may drop: that of files it can open.

        That is done once, and only if the node is about to run out, since the rest of the model must then be read
        from disk. Pages that a process has mapped stay.
        """
        needed = 2 * sum(weight.nbytes for weight in weights)  # for the file's pages and for the copies
        if self._may_migrate or self._has_dropped_cache or self._room("MemFree") >= needed:
            return
        self._has_dropped_cache = True
        files = {MappedFile.under(view) for weight in weights for view in weight.stored()}
        for folder, suffix in {(file.path.parent, file.path.suffix) for file in files if file is not None}:
            for path in filter(Path.is_file, folder.glob(f"*{suffix}")):
                with contextlib.suppress(OSError), path.open("rb", buffering=0) as reader:
                    os.posix_fadvise(reader.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def migrate(self, weights: Sequence[Weight]) -> None:
        """Moves the pages that are on other nodes. A node that has only programs' memory left is not pressed."""
        spans = _page_spans(weights)
        self._addresses += (start for start, _ in spans)
        if self._room("MemFree", "Active(file)", "Inactive(file)") < sum(end - start for start, end in spans):
            self._was_full = True
        elif self._may_migrate:
            for start, end in spans:
                _mbind(start, end - start, _MPOL_BIND, self._node)
                _mbind(start, end - start, _MPOL_DEFAULT)  # so that no later page fault is bound to the node

    def note(self) -> str | None:
        """For the user, if a noticeable part of the weights is on other nodes."""
        placed = self._bytes_by_node()
        total = sum(placed.values())
        if (elsewhere := total - placed.get(self._node, 0)) <= _TOLERATED_SHARE * total:
            return None
        if self._was_full:
            cause = "the node is full; stop other programs, or choose the larger nodes with --numa-nodes"
        elif self._may_migrate:
            cause = "Linux could not move them, as when the node is nearly full or another program maps the same file"
        else:
            cause = (
                "this process may not call mbind to move them; allow that (docker run --cap-add SYS_NICE), or empty "
                "the host's page cache before the start (sync; echo 1 > /proc/sys/vm/drop_caches)"
            )
        return (
            f"{format_bytes(elsewhere)} of the {format_bytes(total)} of experts for NUMA node {self._node} are in "
            f"other nodes' memory, which slows decoding: {cause}"
        )

    def _room(self, *fields: str) -> float:
        memory = node_memory(self._node, self._root)
        return sum(memory.get(field, 0) for field in fields) - _RESERVED_SHARE * memory.get("MemTotal", 0)

    def _bytes_by_node(self) -> dict[int, int]:
        """Of the mappings that hold the weights. numa_maps has a line for each mapping, and needs no privilege."""
        lines = read_text(self._root / "proc/self/numa_maps").splitlines()
        starts = [int(line.partition(" ")[0], 16) for line in lines]
        placed: dict[int, int] = {}
        for index in {bisect.bisect(starts, address) - 1 for address in self._addresses} - {-1}:
            for node, pages in re.findall(r" N(\d+)=(\d+)", lines[index]):
                placed[int(node)] = placed.get(int(node), 0) + int(pages) * mmap.PAGESIZE
        return placed


def _page_spans(weights: Iterable[Weight]) -> list[tuple[int, int]]:
    """The address ranges that they take, beginning on a page, with neighbours joined."""
    spans: list[tuple[int, int]] = []
    for start, end in sorted(byte_bounds(weight.data) for weight in weights if weight.nbytes):
        start -= start % mmap.PAGESIZE
        if spans and start <= spans[-1][1]:
            start = spans.pop()[0]
        spans.append((start, end))
    return spans


def _mbind(address: int, length: int, mode: int, node: int | None = None) -> bool:
    """With a node, it also moves the range's pages there. The C library has no wrapper for this call."""
    words = 0 if node is None else node // 64 + 1
    mask = ctypes.create_string_buffer(b"" if node is None else (1 << node).to_bytes(8 * words, "little"))
    numbers = (_SYS_MBIND, address, length, mode, ctypes.addressof(mask), 64 * words + 1, _MPOL_MF_MOVE * bool(words))
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, numbers)) == 0
