"""Which CPUs of a host the expert shards and the GPU stages run on."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ktray.errors import PlanError
from ktray.planner.gpu import Gpu
from ktray.planner.hardware import Hardware
from ktray.settings import Settings, format_ranges, parse_cpu_list

_CpuLists = Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class CorePlan:
    shards: tuple[tuple[int, ...], ...]
    stage_cpus: tuple[int | None, ...]  # for the thread that launches each GPU stage's kernels; None if any will do
    shared: bool  # stages or other shards run on the same CPUs
    idlers: bool  # keep those CPUs from halting while a CPU stage and the shards hand them over
    notes: tuple[str, ...]
    binds: bool = True  # threads to those CPUs

    @property
    def threads(self) -> int:
        return sum(map(len, self.shards))


def plan_cores(settings: Settings, hardware: Hardware, gpus: Sequence[Gpu], has_stages: bool = True) -> CorePlan:
    """`gpus` has the card of each GPU stage. Keeps off other deployments' cores, or else binds no thread."""
    given = [*map(parse_cpu_list, settings.numa_nodes.split(";"))] if settings.numa_nodes else []
    if not (nodes := _as_node_numbers(given, settings, hardware)):
        return _plan_cores(settings, hardware, given or hardware.numa_nodes, gpus, has_stages)
    cores = _plan_cores(settings.model_copy(update={"numa_nodes": None}), hardware, nodes, gpus, has_stages)
    note = (
        f"--numa-nodes '{settings.numa_nodes}' is read as the numbers of NUMA nodes, which have the CPUs "
        f"'{';'.join(map(format_ranges, nodes))}'; to read it as CPUs, add --expert-threads {len(nodes)}"
    )
    return replace(cores, notes=(note, *cores.notes))


def choose_cpus(hardware: Hardware, nodes: _CpuLists, threads: int) -> tuple[tuple[int, ...], ...]:
    """The best CPUs of each node that gets any. Nodes take turns, since each does an equal share of the work."""
    ranked = [_best_first(hardware, node) for node in nodes]
    turns = sorted((turn, node, cpu) for node, own in enumerate(ranked) for turn, cpu in enumerate(own))[:threads]
    return tuple(filter(None, (tuple(cpu for _, n, cpu in turns if n == node) for node in range(len(nodes)))))


def _best_first(hardware: Hardware, cpus: Iterable[int]) -> list[int]:
    """Whole cores come before second threads, and fast cores before slow ones.

    Among equals the L3 caches take turns, as a few cores can use up the bandwidth of an AMD chiplet. Each gives its
    lowest CPUs last, because interrupts land there.
    """
    cache_of = {cpu: group[0] for group in hardware.cache_groups for cpu in group}
    seen: Counter[object] = Counter()
    ranks = {}
    for cpu in sorted(cpus, reverse=True):
        kind = cpu in hardware.second_threads, hardware.slowness(cpu)
        ranks[cpu] = kind, seen[kind, cache_of.get(cpu)]
        seen[kind, cache_of.get(cpu)] += 1
    return sorted(ranks, key=ranks.__getitem__)


def _as_node_numbers(given: _CpuLists, settings: Settings, hardware: Hardware) -> _CpuLists:
    """--numa-nodes lists CPUs, but `0,1` on two sockets means the nodes, unless so few threads were asked for."""
    numbers, nodes = [number for shard in given for number in shard], hardware.nodes_by_id
    wants_more_threads = settings.expert_threads is None or settings.expert_threads > len(numbers)
    is_one_list = len(given) in (1, len(numbers)) and len(set(numbers)) == len(numbers)  # as in 0,1 or 0;1
    if not (wants_more_threads and is_one_list and nodes.keys() >= set(numbers)):
        return []
    return [] if all(nodes[number] == (number,) for number in numbers) else [nodes[number] for number in numbers]


def _plan_cores(
    settings: Settings, hardware: Hardware, nodes: _CpuLists, gpus: Sequence[Gpu], has_stages: bool
) -> CorePlan:
    if strangers := {cpu for node in nodes for cpu in node} - hardware.cpus:
        user = f"node {hardware.name}" if hardware.name else "this process"
        raise PlanError(
            f"--numa-nodes names CPU {min(strangers)}, but {user} may use only CPUs {format_ranges(hardware.cpus)}"
        )
    free = hardware.free_cpus
    alone = _plan_on(nodes, hardware.cpus, settings, hardware, gpus, has_stages)
    if settings.numa_nodes:
        if clashes := hardware.taken_cpus.intersection(cpu for node in nodes for cpu in node):
            return _unbound(alone, f"--numa-nodes names CPUs that other deployments have ({format_ranges(clashes)})")
        return alone
    if not hardware.owns_cpus:  # every such container would choose the same, and claims do not reach between them
        cause = "this process has a CPU quota and no cores of its own (docker run --cpuset-cpus, systemd's AllowedCPUs)"
        return replace(alone, binds=False, notes=(f"{cause}, so threads run unpinned", *alone.notes))
    if free == hardware.cpus:
        return alone
    free_nodes = [tuple(cpu for cpu in node if cpu in free) for node in nodes]
    if not any(free_nodes):
        return _unbound(alone, "other deployments have every core")
    cores = _plan_on(free_nodes, free, settings, hardware, gpus, has_stages)
    if cores.threads >= alone.threads:
        return cores
    note = (
        f"other deployments have CPUs {format_ranges(hardware.cpus - free)}, which leaves {cores.threads} of "
        f"{alone.threads} threads; --expert-threads for each would share them out"
    )
    return replace(cores, notes=(note, *cores.notes))


def _unbound(cores: CorePlan, cause: str) -> CorePlan:
    note = f"{cause}, so threads run unpinned and share cores with them, which is slower"
    return replace(cores, shared=True, idlers=False, binds=False, notes=(note, *cores.notes))


def _plan_on(
    nodes: _CpuLists,
    cpus: frozenset[int],
    settings: Settings,
    hardware: Hardware,
    gpus: Sequence[Gpu],
    has_stages: bool,
) -> CorePlan:
    """The shards get CPUs of `nodes`, and the GPU stages any others among `cpus`."""
    cpu_stages = has_stages and not gpus
    usable = min(len(cpus), hardware.cpu_quota or len(cpus))
    listed, offered = sum(map(len, nodes)), {cpu for node in nodes for cpu in node}
    limit = listed if settings.numa_nodes else min(usable, listed)
    # A GPU's stage needs a CPU to launch from, and the router, the engine and Ray's calls share one more.
    spare = 0 if cpu_stages else len(gpus) + 1
    cores = (cpus if settings.numa_nodes else offered) - hardware.second_threads
    free_cores = max(1, min(len(cores), hardware.core_share or len(cores), usable - spare))
    threads = min(settings.expert_threads or (listed if settings.numa_nodes else free_cores), limit)

    asked, notes = settings.expert_threads or 0, []
    if threads < asked:
        notes.append(f"--expert-threads {asked} is more than the {limit} usable CPUs; using {threads}")
    if asked and threads > free_cores:
        notes.append(f"{threads} expert threads are more than the {free_cores} free cores, which is usually slower")
    if settings.numa_nodes and len(nodes) == 1 and asked != listed and listed <= max(1, usable // 4) < usable:
        whole = ";".join(map(format_ranges, hardware.numa_nodes))
        notes.append(
            f"--numa-nodes lists CPUs, so experts run on only {listed} of {usable}; all the nodes are '{whole}'"
        )

    # A stage may take a CPU that the shards were offered only if they have enough without it.
    open_cpus = cpus if listed - threads >= len(gpus) else cpus - offered
    stage_cpus = _stage_cpus(hardware, gpus, open_cpus & hardware.free_cpus if threads + spare <= usable else set())
    shards = choose_cpus(hardware, [tuple(cpu for cpu in node if cpu not in stage_cpus) for node in nodes], threads)
    chosen = {cpu for shard in shards for cpu in shard}
    # An idler's time would count against a quota, and a lone core is busy at every handover.
    owned = chosen <= hardware.free_cpus and (hardware.cpu_quota or len(hardware.cpus)) >= len(hardware.cpus)
    idlers = cpu_stages and threads > 1 and owned
    shared = cpu_stages or len(chosen) < threads or threads >= usable
    return CorePlan(shards, stage_cpus, shared, idlers, tuple(notes))


def _stage_cpus(hardware: Hardware, gpus: Sequence[Gpu], open_cpus: Iterable[int]) -> tuple[int | None, ...]:
    """A fast CPU on each card's own NUMA node, and among those the one that the shards would take last.

    Where all CPUs are as fast and as near as each other, the choice is left to Linux.
    """
    left, chosen = _best_first(hardware, open_cpus)[::-1], []
    for gpu in gpus:
        near = hardware.cpus if gpu.numa_node is None else hardware.nodes_by_id.get(gpu.numa_node, hardware.cpus)
        best = {cpu for cpu in near if hardware.slowness(cpu) == 0}
        cpu = None if best == hardware.cpus else next((cpu for cpu in left if cpu in best), None)
        chosen.append(cpu)
        left = [other for other in left if other != cpu]
    return tuple(chosen)
