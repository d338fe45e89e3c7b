"""Fits the experts into the RAM of several hosts, moving layers between stages and cutting stages as needed."""

import itertools
from collections.abc import Sequence

from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Hardware
from ktray.planner.homes import employ, house_experts
from ktray.planner.layers import local_split
from ktray.planner.memory import Memory, measure_plan
from ktray.planner.plan import DeploymentPlan
from ktray.planner.refusals import lacking_bytes
from ktray.planner.seats import Seat, seated, with_layers

_HEADROOM = 0.05  # of a host's memory, if it can be had: Ray kills workers on a node that is fuller


class Spreader:
    """Starts from `seats` that suit the GPUs, each with its experts on its own host."""

    def __init__(
        self, blank: DeploymentPlan, seats: Sequence[Seat], hosts: Sequence[Hardware], cluster: Cluster
    ) -> None:
        self._blank, self._seats, self._hosts, self._cluster = blank, seats, hosts, cluster
        self._draft = seated(blank, seats, cluster)
        self._memory = measure_plan(self._draft, *cluster)
        self._stage_hosts = cluster.named(self._draft.hosts)

    def plan(self) -> DeploymentPlan:
        """It may not fit."""
        if self._draft_will_do():
            return self._draft
        settings = self._blank.settings
        moves = (True, False) if len(self._stage_hosts) > 1 and not settings.layer_split else (False,)
        cuts = (False,) if settings.stage_count else (True, False)
        refused = []
        for cut, move in itertools.product(cuts, moves):
            tight, memory = self._settled(move, cut, headroom=0)
            if memory.fits:
                roomy, memory = self._settled(move, cut, _HEADROOM)
                return roomy if memory.fits and (tight.remote_layers or not roomy.remote_layers) else tight
            refused.append(tight)
            # The other ways spare the GPUs, at a cost in RAM.
            if lacking_bytes(memory.hosts) or lacking_bytes(self._memory.gpus):
                break
        return refused[0]

    def _draft_will_do(self) -> bool:
        draft, nodes = self._draft, self._blank.settings.nodes
        allowed = all(self._stage_hosts[shard.host].holds_experts for shard in draft.shards)
        roomy = all(budget.left >= _HEADROOM * budget.capacity for budget in self._memory.hosts)
        return allowed and roomy and nodes in (None, len(draft.hosts))

    def _settled(self, move: bool, cut: bool, headroom: float) -> tuple[DeploymentPlan, Memory]:
        """Processes and buffers depend on where the experts are, so it tries again while those outgrow their room."""
        reserved = dict.fromkeys((host.name for host in self._hosts), 0) | _fixed_bytes(self._draft, self._memory)
        while True:
            rooms = {host.name: int((1 - headroom) * host.memory_bytes) - reserved[host.name] for host in self._hosts}
            plan = seated(self._blank, self._housed(rooms, move, cut), self._cluster)
            memory = measure_plan(plan, *self._cluster)
            grown = {name: size for name, size in _fixed_bytes(plan, memory).items() if size > reserved[name]}
            if not grown or all(budget.left >= headroom * budget.capacity for budget in memory.hosts):
                return plan, memory
            reserved |= grown

    def _housed(self, rooms: dict[str, int], move: bool, cut: bool) -> list[Seat]:
        seats, memory, draft = self._seats, self._memory, self._draft
        if move:
            ram = [rooms[name] for name in draft.hosts]
            seats = with_layers(seats, local_split(draft, ram, [host.holds_experts for host in self._stage_hosts]))
            memory = measure_plan(seated(self._blank, seats, self._cluster), *self._cluster)
        own = {name: ram.weights + ram.kv + ram.cache for name, ram in zip(draft.hosts, memory.hosts, strict=True)}
        holders = [host for host in self._hosts if host.holds_experts]
        rooms = {host.name: rooms[host.name] - own.get(host.name, 0) for host in holders}
        housed = house_experts(seats, draft.resident_expert_bytes, rooms, holders, cut)
        return employ(housed, draft.resident_expert_bytes, rooms, cut) if draft.settings.nodes else housed


def _fixed_bytes(plan: DeploymentPlan, memory: Memory) -> dict[str, int]:
    return {name: ram.workspaces + ram.overhead for name, ram in zip(plan.hosts, memory.hosts, strict=True)}
