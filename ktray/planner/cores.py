"""Which CPUs the expert shards run on."""

from dataclasses import dataclass

from ktray.errors import PlanError
from ktray.planner.hardware import Hardware
from ktray.settings import Settings, format_ranges, parse_cpu_list


@dataclass(frozen=True)
class CorePlan:
    shards: tuple[tuple[int, ...], ...]
    shared: bool  # stages or other shards run on the same CPUs
    idlers: bool  # keep those CPUs from halting while a CPU stage and the shards hand them over
    notes: tuple[str, ...]


def plan_cores(settings: Settings, hardware: Hardware, gpu_stages: int) -> CorePlan:
    nodes = hardware.numa_nodes
    if settings.numa_nodes:
        nodes = tuple(map(parse_cpu_list, settings.numa_nodes.split(";")))
        if strangers := {cpu for node in nodes for cpu in node} - hardware.cpus:
            raise PlanError(
                f"--numa-nodes names CPU {min(strangers)}, but this process may use only {sorted(hardware.cpus)}"
            )
    usable = min(len(hardware.cpus), hardware.cpu_quota or len(hardware.cpus))
    listed = sum(map(len, nodes))
    limit = listed if settings.numa_nodes else usable
    # A GPU's stage needs a CPU to launch from, and the router, the engine and Ray share one more.
    spare = gpu_stages + 1 if gpu_stages else 0
    free_cores = max(1, min(len(hardware.cpus - hardware.second_threads), usable - spare))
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
    turns = sorted((turn, node, cpu) for node, cpus in enumerate(ranked) for turn, cpu in enumerate(cpus))[:threads]
    shards = tuple(filter(None, (tuple(cpu for _, n, cpu in turns if n == node) for node in range(len(nodes)))))
    overlap = len({cpu for _, _, cpu in turns}) < threads
    # An idler's time would count against a quota, and a lone core is busy at every handover.
    idlers = not gpu_stages and threads > 1 and usable == len(hardware.cpus)
    return CorePlan(shards, not gpu_stages or overlap or threads >= usable, idlers, tuple(notes))
