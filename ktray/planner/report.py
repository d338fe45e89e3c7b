"""A plan as plain data, for `ktray plan`. Sizes are in bytes."""

from dataclasses import asdict
from typing import Any

from ktray.planner.cluster import Cluster
from ktray.planner.memory import Budget, Memory, measure_plan
from ktray.planner.plan import DeploymentPlan
from ktray.planner.speed import estimate_speed


def describe(plan: DeploymentPlan, cluster: Cluster) -> dict[str, Any]:
    memory, speed = measure_plan(plan, *cluster), estimate_speed(plan, cluster)
    hosts = _hosts(plan, memory)
    return {
        "model": plan.settings.served_name,
        "summary": plan.summary(),
        "fits": memory.fits,
        "context_length": plan.context_length,
        "kv_tokens": plan.kv_tokens,
        "chunk_size": plan.max_tokens,
        "max_batch_size": plan.max_sequences,
        "layer_split": [len(stage.layers) for stage in plan.stages],
        "gpu_expert_layers": plan.gpu_expert_layers,
        "stages": [
            {"node": plan.hosts[stage.host], "expert_node": plan.hosts[stage.expert_host], "layers": [*stage.layers]}
            for stage in plan.stages
        ],
        "gpus": _gpus(plan, memory),
        "numa_nodes": [
            _sizes(budget)
            | {"node": plan.hosts[shard.host], "cpus": sorted(shard.cpus), "layers": plan.layers_on(shard.host)}
            for shard, budget in zip(plan.shards, memory.nodes, strict=True)
        ],
        "hosts": hosts,
        **({"host": hosts[0], "pinned": hosts[0]["pinned"]} if len(hosts) == 1 else {}),
        "decode": {
            "tokens_per_second": speed.tokens_per_second,
            "expert_ms": 1000 * speed.experts,
            "stage_ms": 1000 * speed.stages,
            "other_ms": 1000 * speed.other,
            "remote_stage_ms": 1000 * speed.remote_stages,
            "remote_shard_ms": 1000 * speed.remote_shards,
            "host_bandwidth": speed.host_bandwidth,
        },
        "notes": plan.notes,
    }


def _gpus(plan: DeploymentPlan, memory: Memory) -> list[dict[str, Any]]:
    rows = []
    for gpu, budget in zip(dict.fromkeys(s.gpu for s in plan.stages if s.gpu), memory.gpus, strict=True):
        stages = [stage for stage in plan.stages if stage.gpu == gpu]
        own = {
            "node": plan.hosts[stages[0].host],
            "card": gpu.name,
            "layers": [layer for stage in stages for layer in stage.layers],
            "cached_experts": max(stage.cached_experts for stage in stages),
        }
        rows.append(_sizes(budget) | own)
    return rows


def _hosts(plan: DeploymentPlan, memory: Memory) -> list[dict[str, Any]]:
    return [
        _sizes(budget)
        | {
            "node": name,
            "layers": [] if plan.distinct_gpus else plan.stage_layers_on(index),
            "pinned": {"used": pinned.used, "capacity": pinned.capacity},
            "object_store": plan.object_store_bytes_on(index),
        }
        for index, (name, budget, pinned) in enumerate(zip(plan.hosts, memory.hosts, memory.pinned, strict=True))
    ]


def _sizes(budget: Budget) -> dict[str, Any]:
    return asdict(budget) | {"used": budget.used, "left": budget.left}
