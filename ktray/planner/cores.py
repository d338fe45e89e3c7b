"""Which CPUs of a host the expert shards run on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ktray.errors import PlanError
from ktray.planner.hardware import Hardware
from ktray.settings import Settings, format_ranges, parse_cpu_list


@dataclass(frozen=True)
class CorePlan:
    shards: tuple[tuple[int, ...], ...]
    shared: bool  # stages or other shards run on the same CPUs
    idlers: bool  # keep those CPUs from halting while a CPU stage and the shards hand them over
    notes: tuple[str, ...]
    binds: bool = True  # threads to those CPUs

    @property
    def threads(self) -> int:
        return sum(map(len, self.shards))


def plan_cores(settings: Settings, hardware: Hardware, gpu_stages: int, has_stages: bool = True) -> CorePlan:
    """Keeps off the cores that other deployments have taken, or else binds no thread."""
    nodes = _given_nodes(settings, hardware) or hardware.numa_nodes
    alone = _plan_on(nodes, hardware.cpus, settings, hardware, gpu_stages, has_stages)
    free = hardware.free_cpus
    if settings.numa_nodes:
        if clashes := hardware.taken_cpus.intersection(cpu for node in nodes for cpu in node):
            return _unbound(alone, f"--numa-nodes names CPUs that other deployments have ({format_ranges(clashes)})")
        return alone
    if not hardware.owns_cpus:  # every such container would choose the same, and claims do not reach between them
        cause = "this container has a CPU quota and no cores of its own (docker run --cpuset-cpus)"
        return replace(alone, binds=False, notes=(f"{cause}, so threads run unpinned", *alone.notes))
    if free == hardware.cpus:
        return alone
    if not free:
        return _unbound(alone, "other deployments have every core")
    free_nodes = [tuple(cpu for cpu in node if cpu in free) for node in nodes]
    cores = _plan_on(free_nodes, free, settings, hardware, gpu_stages, has_stages)
    if cores.threads >= alone.threads:
        return cores
    note = (
        f"other deployments have CPUs {format_ranges(hardware.cpus - free)}, which leaves {cores.threads} of "
        f"{alone.threads} threads; --expert-threads for each would share them out"
    )
    return replace(cores, notes=(note, *cores.notes))


def _given_nodes(settings: Settings, hardware: Hardware) -> tuple[tuple[int, ...], ...]:
    nodes = tuple(map(parse_cpu_list, settings.numa_nodes.split(";"))) if settings.numa_nodes else ()
    if strangers := {cpu for node in nodes for cpu in node} - hardware.cpus:
        user = f"node {hardware.name}" if hardware.name else "this process"
        raise PlanError(f"--numa-nodes names CPU {min(strangers)}, but {user} may use only {sorted(hardware.cpus)}")
    return nodes


def _unbound(cores: CorePlan, cause: str) -> CorePlan:
    note = f"{cause}, so threads run unpinned and share cores with them, which is slower"
    return replace(cores, shared=True, idlers=False, binds=False, notes=(note, *cores.notes))


def _plan_on(
    nodes: Sequence[tuple[int, ...]],
    cpus: frozenset[int],
    settings: Settings,
    hardware: Hardware,
    gpu_stages: int,
    has_stages: bool,
) -> CorePlan:
    cpu_stages = has_stages and not gpu_stages
    usable = min(len(cpus), hardware.cpu_quota or len(cpus))
    listed = sum(map(len, nodes))
    limit = listed if settings.numa_nodes else usable
    # A GPU's stage needs a CPU to launch from, and the router, the engine and Ray's calls share one more.
    spare = 0 if cpu_stages else gpu_stages + 1
    free_cores = max(1, min(len(cpus - hardware.second_threads), usable - spare))
    threads = min(settings.expert_threads or (listed if settings.numa_nodes else free_cores), limit)

    asked, notes = settings.expert_threads or 0, []
    if threads < asked:
        notes.append(f"--expert-threads {asked} is more than the {limit} usable CPUs; using {threads}")
    if asked and threads > free_cores:
        notes.append(f"{threads} expert threads are more than the {free_cores} free cores, which is usually slower")
    if settings.numa_nodes and listed == 1 < usable:
        whole = ";".join(map(format_ranges, hardware.numa_nodes))
        notes.append(f"--numa-nodes lists CPUs, so there is just one expert thread; all the nodes are '{whole}'")

    # Nodes take turns, and each gives whole cores first. Its lowest CPUs, where interrupts land, come last.
    ranked = [sorted(node, key=lambda cpu: (cpu in hardware.second_threads, -cpu)) for node in nodes]
    turns = sorted((turn, node, cpu) for node, own in enumerate(ranked) for turn, cpu in enumerate(own))[:threads]
    shards = tuple(filter(None, (tuple(cpu for _, n, cpu in turns if n == node) for node in range(len(nodes)))))
    chosen = {cpu for _, _, cpu in turns}
    # An idler's time would count against a quota, and a lone core is busy at every handover.
    owned = chosen <= hardware.free_cpus and (hardware.cpu_quota or len(hardware.cpus)) >= len(hardware.cpus)
    idlers = cpu_stages and threads > 1 and owned
    return CorePlan(shards, cpu_stages or len(chosen) < threads or threads >= usable, idlers, tuple(notes))
