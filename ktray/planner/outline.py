"""A running deployment's parts, for the page's picture of it. Sizes are in bytes."""

from typing import Any

from ktray.attention.spec import PAGE_SIZE
from ktray.planner.plan import DeploymentPlan
from ktray.settings import format_ranges


def outline(plan: DeploymentPlan) -> dict[str, Any]:
    experts = plan.sizes.experts
    stages = [
        {
            "node": plan.hosts[stage.host],
            "device": stage.gpu.name if stage.gpu else "CPU",
            "layers": format_ranges(stage.layers),
            "weights": plan.sizes.for_layers(stage.layers),
            "kv": len(stage.layers) * plan.kv_bytes_per_layer,
            "experts": sum(experts[layer] for layer in plan.gpu_expert_layers if layer in stage.layers),
            "expert_cache": stage.cached_experts * plan.slot_bytes(index),
        }
        for index, stage in enumerate(plan.stages)
    ]
    shards = [
        {
            "node": plan.hosts[shard.host],
            "threads": len(shard.cpus),
            "cpus": format_ranges(shard.cpus),
            "experts": shard.expert_bytes // shard.count,
        }
        for shard in plan.shards
    ]
    return {
        "stages": stages,
        "shards": shards,
        "page_tokens": PAGE_SIZE,
        "ram_pages": plan.ram_pages,
        "disk_bytes": plan.settings.cache_disk_bytes,
        "max_batch_size": plan.max_sequences,
        "max_queue": plan.settings.max_queue,
    }
