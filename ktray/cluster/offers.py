"""What each node of a Ray cluster can give to one replica. It works on Ray's descriptions, and calls nothing."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from ktray.errors import PlanError
from ktray.planner.hardware import Hardware, Role
from ktray.planner.planner import LacksHardware
from ktray.settings import Settings

ROLE_LABEL = "ktray.role"


class NodesBusy(LacksHardware):
    """Others hold resources that would be of use."""


@dataclass(frozen=True)
class Offer:
    node: str  # Ray's id
    name: str
    role: Role
    sharers: int  # replicas that the node is divided among
    total: Mapping[str, float]  # Ray's resources
    cpus: float
    gpus: int
    memory: float  # in Ray's units, which are less than the node has

    def cut(self, whole: Hardware) -> Hardware:
        """Which GPUs Ray will hand out is not known yet, so the emptiest stand in.

        Unusable cards stay in the list, for the plan to say why it leaves them out.
        """
        usable = whole.cpu_quota or len(whole.cpus)
        cpus = max(1, min(int(self.cpus), usable // self.sharers))
        if whole.usable_gpus and not self.gpus:
            note = f"{whole.usable_gpus[0].name} cannot be used: Ray counts no GPU on this node (ray start --num-gpus)"
            whole = replace(whole.without_gpus(), gpu_notes=(*whole.gpu_notes, note))
        emptiest = sorted(whole.usable_gpus, key=lambda gpu: -gpu.free_bytes)[: self.gpus]
        store = min(int(self.total["object_store_memory"]), whole.object_store_bytes or math.inf)
        return replace(
            whole,
            name=self.name,
            role=self.role,
            gpus=tuple(gpu for gpu in whole.gpus if gpu in emptiest or not gpu.is_supported),
            cpu_quota=cpus if cpus < usable else whole.cpu_quota,
            core_share=max(1, len(whole.cpus - whole.second_threads) // self.sharers),
            memory_bytes=int(whole.memory_bytes * (self.memory / self.total["memory"])),
            object_store_bytes=int(store) // self.sharers,
        )

    def bundle(self, settings: Settings, has_stages: bool, share_of_memory: float) -> dict[str, float]:
        amounts = {
            "CPU": min(self.cpus, settings.expert_threads or math.inf),
            "GPU": min(self.gpus, settings.stage_count or math.inf) * has_stages,
            "memory": int(self.memory * min(1, share_of_memory)),
        }
        return {name: float(amount) for name, amount in amounts.items() if amount}


def make_offers(
    settings: Settings, replicas: int, nodes: Sequence[Mapping[str, Any]], free: Mapping[str, Mapping[str, float]]
) -> tuple[list[Offer], list[str]]:
    """Also says why other nodes offer nothing. `replicas` counts those of all models that may run at once."""
    usable = [node for node in nodes if node["Alive"] and node["Resources"].get("CPU") and _role(node) != "none"]
    if not usable:
        raise LacksHardware(f"no node of the Ray cluster offers a CPU, and has a {ROLE_LABEL} label other than none")

    def gpus_of(node: Mapping[str, Any]) -> int:
        return 0 if settings.device == "cpu" or _role(node) == "experts" else int(node["Resources"].get("GPU", 0))

    with_gpus = [node for node in usable if gpus_of(node)]
    leaders = with_gpus or [node for node in usable if _role(node) != "experts"]
    # Nodes with many GPUs take the replicas that those with few cannot.
    crowd = next((n for n in range(replicas + 1) if sum(min(n, gpus_of(node)) for node in with_gpus) >= replicas), 0)
    offers, busy, names = [], [], _names(nodes)
    for node in usable:
        total, left, name = node["Resources"], free.get(node["NodeID"], {}), names[node["NodeID"]]
        # Every replica needs a node for its stages, and may need one of the others for its experts.
        alike = len(leaders) if node in leaders else len(usable) - len(leaders)
        even = math.ceil(max(replicas / alike, replicas * (settings.nodes or 1) / len(usable)))
        sharers = min(replicas, max(even, min(crowd, gpus_of(node))))
        share = math.floor(100 * total["CPU"] / sharers) / 100
        cpus = min(share, left.get("CPU", 0))
        gpu_share = min(max(1, gpus_of(node) // sharers), gpus_of(node))
        gpus = min(gpu_share, int(left.get("GPU", 0)))
        # A replica keeps its plan for life, so it does not make do with the crumbs of one that is draining.
        if cpus < (settings.expert_threads or math.inf) and cpus <= share / 2:
            busy.append(f"{name or 'the node'} has {cpus:g} of its {total['CPU']:g} CPUs free")
        elif gpus < min(gpu_share, settings.stage_count or gpu_share):
            busy.append(f"{name or 'the node'} has {gpus} of its {gpus_of(node)} GPUs free")
        else:
            offers.append(Offer(node["NodeID"], name, _role(node), sharers, total, cpus, gpus, left.get("memory", 0)))
    if not offers or (with_gpus and not any(offer.gpus for offer in offers)):
        way_out = "add a node, end what holds them, or ask for less with --stages and --expert-threads"
        raise NodesBusy("; ".join([*busy, way_out]))
    return offers, busy


def _role(node: Mapping[str, Any]) -> Any:
    role = node.get("Labels", {}).get(ROLE_LABEL, "any")
    if role not in (*get_args(Role), "none"):
        raise PlanError(f"{node['NodeManagerHostname']} has {ROLE_LABEL}={role!r}; it must be stages, experts or none")
    return role


def _names(nodes: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """A lone node needs none."""
    hostnames = {node["NodeID"]: node["NodeManagerHostname"] for node in nodes if node["Alive"]}
    counts = Counter(hostnames.values())
    names = {node: name if counts[name] == 1 else f"{name}/{node[:6]}" for node, name in hostnames.items()}
    return names if len(names) > 1 else dict.fromkeys(names, "")
