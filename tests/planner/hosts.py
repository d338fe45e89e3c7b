"""Made-up clusters, and what must hold for every plan on one."""

from dataclasses import replace

from ktray.planner.cluster import Cluster
from ktray.planner.gpu import Gpu
from ktray.planner.hardware import Hardware

GIB = 1 << 30


def host(ram, *cards, cores=16, numa_nodes=1, **fields):
    """Sizes are in GiB."""
    nodes = tuple(tuple(range(node * cores, (node + 1) * cores)) for node in range(numa_nodes))
    return Hardware(nodes, int(ram * GIB), tuple(Gpu("", "Card", int(size * GIB)) for size in cards), **fields)


def cluster_of(*hosts):
    """They are named a, b, c and so on."""
    return Cluster(
        replace(each, name=name, gpus=tuple(replace(gpu, uuid=f"GPU-{name}{i}") for i, gpu in enumerate(each.gpus)))
        for name, each in zip("abcdefghijklmnop", hosts, strict=False)
    )


def assert_placed_soundly(plan, planner):
    hosts, memory, settings = planner.cluster.named(plan.hosts), planner.memory(plan), plan.settings
    assert memory.fits
    assert planner.host_bytes(plan) == [budget.used for budget in memory.hosts]
    assert [layer for stage in plan.stages for layer in stage.layers] == [*range(plan.model.layers)]
    assert all(stage.layers for stage in plan.stages)
    assert plan.stages[0].host == 0
    assert {part.host for part in (*plan.stages, *plan.shards)} == set(range(len(set(plan.hosts))))
    assert settings.nodes in (None, len(hosts))
    assert settings.stage_count in (None, len(plan.stages))

    assert sorted(layer for i in range(len(hosts)) for layer in plan.layers_on(i)) == plan.host_expert_layers
    assert [shard.layout.server for shard in plan.shards] == [f"expert shard {i}" for i in range(len(plan.shards))]
    for index, own in enumerate(hosts):
        shards = [shard for shard in plan.shards if shard.host == index]
        held = sum(plan.sizes.experts[layer] for layer in plan.layers_on(index))
        assert bool(shards) == bool(held)
        assert not shards or own.role != "stages"
        assert [(s.index, s.count, s.expert_bytes) for s in shards] == [
            (i, len(shards), held) for i in range(len(shards))
        ]
        assert settings.experts_from_disk or 0 <= held - memory.hosts[index].experts < max(1, len(shards))
        assert plan.bound_cpus(index) <= own.cpus - own.taken_cpus
        assert all(shard.binds or (shard.shares_cores and not shard.idlers) for shard in shards)

    for index, stage in enumerate(plan.stages):
        assert hosts[stage.host].role != "experts"
        assert stage.gpu in hosts[stage.host].gpus if plan.distinct_gpus else stage.cpus
        assert plan.shards_of(index) or not plan.host_layers_of(index)
        if stage.expert_host != stage.host:
            assert plan.host_layers_of(index)
            assert (stage.cached_experts, stage.stream_bytes, stage.pinned_layers) == (0, 0, 0)
