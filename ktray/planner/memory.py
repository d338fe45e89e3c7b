"""How much memory a plan needs, and where."""

from dataclasses import dataclass

from ktray.attention.spec import MlaSpec
from ktray.attention.workspace import gpu_workspace_bytes, step_description_bytes
from ktray.experts.sources import BOUNCE_BUFFERS, BOUNCE_BYTES
from ktray.messages.extras import LOGPROB_COLUMNS
from ktray.ops.expert_scratch import scratch_bytes
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.plan import DeploymentPlan

_CUDA_CONTEXT = 640 << 20  # with its kernels
_GRAPH_LAYER = 128 << 10  # of one captured batch size
_BYTES_PER_TABLE_BYTE = 512  # of pinned memory, in the GPU's page tables
# Before anything is loaded: Ray with the router and the engine, and then each further process.
_SERVER, _SHARD, _CPU_STAGE, _GPU_STAGE = 925 << 20, 70 << 20, 280 << 20, 1000 << 20
_NODE_ACTOR = 125 << 20  # on each host
_DISK_CACHE = 200 << 20  # with the pages that it is reading or writing
_TOKENIZER_BYTES_PER_TOKEN, _GUIDE = 1 << 10, 512 << 10  # on the last stage; a guide's is typical
_STEERING_BYTES_PER_TOKEN = 48  # of one row, if penalties touch the whole vocabulary
_HEAP_HOLES = 64 << 20  # glibc keeps freed blocks of up to 32 MiB, which the next tensors may not fit


@dataclass
class Budget:
    """Bytes on one GPU or NUMA node, or on a host as a whole."""

    name: str
    capacity: int
    weights: int = 0
    experts: int = 0
    cache: int = 0  # of experts on a GPU, and of prefixes on the host
    kv: int = 0
    workspaces: int = 0
    overhead: int = 0  # CUDA contexts and graphs, or processes

    @property
    def used(self) -> int:
        return self.weights + self.experts + self.cache + self.kv + self.workspaces + self.overhead

    @property
    def left(self) -> int:
        return self.capacity - self.used


@dataclass(frozen=True)
class Memory:
    gpus: tuple[Budget, ...]  # those in use, in the order of their stages
    nodes: tuple[Budget, ...]  # one for each shard
    hosts: tuple[Budget, ...]  # one for each of the plan's, its nodes included
    pinned: tuple[Budget, ...]  # a part of each host's

    @property
    def host(self) -> Budget:
        """That of the first stage, which also counts Ray, the router and the engine."""
        return self.hosts[0]

    @property
    def limits(self) -> tuple[Budget, ...]:
        """A NUMA node is not one, since Linux puts what it cannot hold on another."""
        return (*self.gpus, *self.hosts, *self.pinned)

    @property
    def fits(self) -> bool:
        return all(budget.left >= 0 for budget in self.limits)


def measure_plan(plan: DeploymentPlan, *hardware: Hardware) -> Memory:
    """`hardware` may include hosts that the plan does not use."""
    sizes, cluster = plan.sizes, Cluster(hardware)
    used = cluster.named(plan.hosts)
    nodes = [_node_budgets(plan, index, host, cluster) for index, host in enumerate(used)]
    hosts = [
        Budget(
            cluster.label(host),
            host.memory_bytes,
            experts=sum(node.experts for node in own),
            cache=plan.host_slots * plan.page_bytes * len(plan.stage_layers_on(index)),
            workspaces=plan.exchange_bytes(index) + sum(node.workspaces for node in own),
            overhead=_NODE_ACTOR + sum(node.overhead for node in own),
        )
        for index, (host, own) in enumerate(zip(used, nodes, strict=True))
    ]
    hosts[0].overhead += _SERVER + _DISK_CACHE * plan.has_disk_tier
    hosts[plan.stages[-1].host].overhead += (
        plan.model.vocab_size * _TOKENIZER_BYTES_PER_TOKEN + plan.max_guides * _GUIDE
    )
    pinned = [Budget(cluster.locate("pinned memory", host), host.pinnable_bytes) for host in used]
    gpus: dict[Gpu, Budget] = {}
    for index, stage in enumerate(plan.stages):
        budget = host = hosts[stage.host]
        if stage.gpu:
            name = cluster.locate(f"GPU {used[stage.host].gpus.index(stage.gpu)}", used[stage.host])
            budget = gpus.setdefault(stage.gpu, Budget(name, stage.gpu.free_bytes))
        budget.weights += sizes.for_layers(stage.layers)
        budget.experts += sum(sizes.experts[layer] for layer in plan.gpu_expert_layers if layer in stage.layers)
        budget.kv += len(stage.layers) * plan.kv_bytes_per_layer
        budget.workspaces += workspace_bytes(plan, index)
        host.overhead += _GPU_STAGE if stage.gpu else _CPU_STAGE
        if stage.gpu:
            budget.overhead += _CUDA_CONTEXT + len(stage.layers) * graph_bytes_per_layer(plan)
            held = sum(sizes.experts[layer] for layer in plan.host_layers_of(index)[: stage.pinned_layers])
            pinned[stage.host].experts += held
            budget.cache += stage.cached_experts * plan.slot_bytes(index)
            budget.workspaces += stage.stream_bytes
            budget.overhead += held // _BYTES_PER_TABLE_BYTE
            staging = _staging_bytes(plan, index)
            host.workspaces += staging
            pinned[stage.host].workspaces += staging + plan.settings.cuda_registration * plan.mailbox_bytes(index)
    return Memory((*gpus.values(),), tuple(node for own in nodes for node in own), tuple(hosts), tuple(pinned))


def stage_base_bytes(plan: DeploymentPlan, stage: int) -> int:
    """What a GPU stage needs whichever layers it has."""
    return _CUDA_CONTEXT + workspace_bytes(plan, stage)


def graph_bytes_per_layer(plan: DeploymentPlan) -> int:
    return plan.captured_sequences * _GRAPH_LAYER if plan.distinct_gpus else 0


def workspace_bytes(plan: DeploymentPlan, stage: int) -> int:
    """The float32 tensors alive at once in the widest block, the logits and their uses, and attention's buffers."""
    spec, attention, layers = plan.model, plan.attention, plan.stages[stage].layers
    if isinstance(attention, MlaSpec):
        assert spec.latent_heads
        per_head = 2 * attention.rank + attention.rope_dim + spec.latent_heads.key_dim + spec.latent_heads.value_dim
        attending, attended = attention.heads * per_head, attention.heads * attention.rank
    else:
        attending = (3 * attention.heads + 2 * attention.kv_heads) * attention.head_dim
        attended = attention.heads * attention.head_dim
    if plan.stages[stage].gpu:  # attention's result is among its buffers, and the copy for tensor cores has 16 bits
        attending -= attended // 2
    feeding = 3 * max(spec.shared_width, spec.dense_width if spec.dense_layers else 0)
    per_token = 4 * (4 * spec.hidden + max(attending, feeding))
    is_last = stage == len(plan.stages) - 1
    logits = 4 * spec.vocab_size * is_last
    extras = 2 * plan.scored_rows * logits + _STEERING_BYTES_PER_TOKEN * spec.vocab_size * is_last
    step = plan.max_tokens * per_token + plan.max_sequences * logits + extras
    if plan.stages[stage].gpu:  # its captures share their memory
        captures = plan.captured_sequences * (per_token + logits)
        computes = plan.gpu_expert_layers or plan.gpu_share(stage).computes
        for tokens in (plan.max_tokens, plan.captured_sequences) if computes else ():
            step += scratch_bytes(tokens, spec.hidden, spec.expert_width, spec.routing.top_k)
        return step + captures + gpu_workspace_bytes(attention, plan.attention_limits(stage))
    # On the CPU, each capture keeps every tensor of every layer.
    widths = (spec.dense_width if layer in spec.dense_layers else spec.shared_width for layer in layers)
    kept = 4 * sum(2 * spec.hidden + attending + 3 * width for width in widths)
    holes = min(step // 2, _HEAP_HOLES)
    return step + holes + sum(range(plan.captured_sequences + 1)) * (kept + logits)


def _node_budgets(plan: DeploymentPlan, index: int, host: Hardware, cluster: Cluster) -> tuple[Budget, ...]:
    spec, shards = plan.model, [shard for shard in plan.shards if shard.host == index]
    homes = [host.node_of(shard.cpus[0]) for shard in shards]
    return tuple(
        Budget(
            cluster.locate(f"NUMA node {home}", host),
            host.node_capacity(home) // homes.count(home),
            experts=0 if shard.from_disk else shard.expert_bytes // shard.count,
            # Inputs and inner activations, each as float32 and in both int8 encodings.
            workspaces=7 * plan.max_tokens * (spec.hidden + spec.routing.top_k * spec.expert_width // shard.count),
            overhead=_SHARD,
        )
        for shard, home in zip(shards, homes, strict=True)
    )


def _staging_bytes(plan: DeploymentPlan, stage: int) -> int:
    """A GPU stage's own pinned buffers: for input and output, for attention, and in place of unpinned memory."""
    spec = plan.model
    inputs = 4 * plan.max_tokens * (spec.hidden if stage else 1)
    forwarded = 8 * plan.captured_sequences * (spec.hidden + spec.routing.top_k)
    outputs = 4 * plan.max_sequences * spec.hidden
    if stage == len(plan.stages) - 1:  # torch rounds a mask's buffer up to a power of two
        outputs += 4 * plan.max_tokens * LOGPROB_COLUMNS + 2 * plan.max_sequences * spec.vocab_size
    bounced = BOUNCE_BUFFERS * BOUNCE_BYTES * plan.gpu_share(stage).computes
    return inputs + outputs + forwarded + bounced + step_description_bytes(plan.attention, plan.attention_limits(stage))
