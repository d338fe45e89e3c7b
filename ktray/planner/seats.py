"""Turns the places of the stages and their experts into a plan's hosts, stages and shards."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ktray.experts.calls import call_layout
from ktray.experts.shard import ShardPlan
from ktray.planner.cluster import Cluster
from ktray.planner.cores import CorePlan, plan_cores
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.plan import DeploymentPlan, StagePlan

_OWN_CORE_SPIN = 2e-3  # seconds; about one layer of the largest models


class Seat(NamedTuple):
    """A stage, with its hosts by name."""

    host: str
    gpu: Gpu | None
    expert_host: str
    layers: range = range(0)


def with_layers(seats: Sequence[Seat], runs: Sequence[range]) -> list[Seat]:
    return [seat._replace(layers=layers) for seat, layers in zip(seats, runs, strict=True)]


def seated(blank: DeploymentPlan, seats: Sequence[Seat], cluster: Cluster) -> DeploymentPlan:
    """`blank` has everything that does not depend on where things run."""
    names = tuple(dict.fromkeys([*(seat.host for seat in seats), *(seat.expert_host for seat in seats)]))
    stages = tuple(
        StagePlan(seat.layers, seat.gpu, (), host=names.index(seat.host), expert_host=names.index(seat.expert_host))
        for seat in seats
    )
    plan, hosts = replace(blank, hosts=names, stages=stages), cluster.named(names)
    cores = [_cores(plan, index, host) for index, host in enumerate(hosts)]
    notes = [
        f"on {host.name}, {note}" if len(cluster) > 1 else note
        for host, own in zip(hosts, cores, strict=True)
        for note in own.notes
    ]
    return replace(
        plan,
        stages=tuple(_with_cpus(stages, cores)),
        shards=tuple(_shards(plan, cores)),
        shares_cores=any(own.shared for own in cores),
        notes=(*notes, *blank.notes),
    )


def _cores(plan: DeploymentPlan, index: int, host: Hardware) -> CorePlan:
    settings, gpus = plan.settings, [stage.gpu for stage in plan.stages if stage.host == index]
    if len(plan.hosts) > 1 and all(gpus) and not plan.layers_on(index):  # the options are meant for the other hosts
        settings = settings.model_copy(update={"numa_nodes": None, "expert_threads": None})
    return plan_cores(settings, host, [*filter(None, gpus)], has_stages=bool(gpus))


def _with_cpus(stages: Sequence[StagePlan], cores: Sequence[CorePlan]) -> Iterator[StagePlan]:
    """A CPU stage computes on the shards' CPUs, while they wait for it."""
    for_gpus = [iter(own.stage_cpus) for own in cores]
    for stage in stages:
        own = cores[stage.host]
        cpus = [next(for_gpus[stage.host])] if stage.gpu else dict.fromkeys(itertools.chain(*own.shards))
        yield replace(stage, cpus=tuple(cpu for cpu in cpus if cpu is not None), binds=own.binds)


def _shards(plan: DeploymentPlan, cores: Sequence[CorePlan]) -> Iterator[ShardPlan]:
    spec, numbers = plan.model, itertools.count()
    for host, own in enumerate(cores):
        layers = plan.layers_on(host)
        held = sum(plan.sizes.experts[layer] for layer in layers)
        # Both ends of a mailbox wait as its layout says, and a remote stage has its end on its own host.
        callers = {stage.host for stage in plan.stages if stage.expert_host == host}
        spins = host in callers and not any(cores[caller].shared for caller in callers)
        for index, cpus in enumerate(own.shards if layers else ()):
            layout = call_layout(f"expert shard {next(numbers)}", plan.max_tokens, spec.hidden, spec.routing.top_k)
            yield ShardPlan(
                index=index,
                count=len(own.shards),
                cpus=cpus,
                shares_cores=own.shared,
                layout=replace(layout, spin=_OWN_CORE_SPIN if spins else layout.spin, patience=plan.patience),
                expert_bytes=held,
                from_disk=plan.settings.experts_from_disk,
                idlers=own.idlers,
                host=host,
                binds=own.binds,
            )
