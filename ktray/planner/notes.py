"""What the user should know about a plan that fits."""

from collections.abc import Iterator

from ktray.errors import format_bytes
from ktray.planner.cluster import Cluster
from ktray.planner.memory import Memory, measure_plan
from ktray.planner.object_store import on_disk_notes
from ktray.planner.plan import DeploymentPlan, counted
from ktray.planner.speed import remote_shard_seconds, remote_stage_seconds
from ktray.settings import format_ranges


def notes_on(plan: DeploymentPlan, cluster: Cluster) -> Iterator[str]:
    memory = measure_plan(plan, *cluster)
    yield from _on_the_network(plan, cluster)
    yield from _on_caches(plan, memory)
    yield from on_disk_notes(plan, cluster)
    for host, budget in zip(cluster.named(plan.hosts), memory.hosts, strict=True):
        if budget.used > (available := host.available_bytes or budget.used):
            yield (
                f"{budget.name} needs {format_bytes(budget.used)}, but other programs leave only "
                f"{format_bytes(available)}: stop them, or it may run out of memory"
            )
    stretched = plan.settings.rope_scaling and not plan.settings.context_length
    if stretched and plan.context_length < plan.model.context_length:
        yield f"the KV pool limits the context; for all of it, add --context-length {plan.model.context_length}"
    for node in memory.nodes:
        if node.left < 0:
            yield f"{node.name} lacks {format_bytes(-node.left)}, so some of its experts will be slower to read"


def _on_the_network(plan: DeploymentPlan, cluster: Cluster) -> Iterator[str]:
    if seconds := remote_stage_seconds(plan, cluster):
        nodes = len({stage.host for stage in plan.stages})
        yield f"the stages are on {counted(nodes, 'node')}, which adds about {1000 * seconds:.1f} ms a token"
    if layers := plan.remote_layers:
        yield (
            f"the experts of {counted(len(layers), 'layer')} ({format_ranges(layers)}) are on another node than their "
            f"stage, which adds about {1000 * remote_shard_seconds(plan, cluster):.1f} ms a token"
        )


def _on_caches(plan: DeploymentPlan, memory: Memory) -> Iterator[str]:
    settings = plan.settings
    if settings.experts_from_disk and plan.shards:
        experts = sum(plan.sizes.experts[layer] for layer in plan.host_expert_layers)
        left = sum(memory.hosts[host].left for host in {shard.host for shard in plan.shards})
        yield (
            f"{format_bytes(experts)} of experts are read from disk as tokens need them, with "
            f"{format_bytes(left)} of RAM to cache them: expect it to be slow"
        )
    cache = settings.cache_size
    if cache and (cache.share or cache.bytes) and plan.shards and not any(s.cached_experts for s in plan.stages):
        if not plan.distinct_gpus:
            cause = "no GPU is in use"
        elif plan.remote_layers == plan.host_expert_layers:
            cause = "the experts are on other nodes than the GPUs"
        else:
            cause = "it is too small for one expert of each layer"
        yield f"--gpu-expert-cache {settings.gpu_expert_cache} does nothing, as {cause}"
    if settings.cache_ram_bytes and not plan.ram_pages:
        yield f"--cache-ram {settings.cache_ram} does nothing, as one page takes {format_bytes(plan.whole_page_bytes)}"
