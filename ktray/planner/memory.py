"""How much memory a plan needs, and where."""

from dataclasses import dataclass

from ktray.attention.spec import MlaSpec
from ktray.attention.workspace import gpu_workspace_bytes
from ktray.models.model import Model
from ktray.planner.hardware import Hardware
from ktray.planner.plan import DeploymentPlan

_CUDA_CONTEXT = 768 << 20  # with kernels and graphs
_PROCESSES = 2 << 30  # Ray, and ktray's actors before they load anything


@dataclass(frozen=True)
class WeightSizes:
    embedding: int
    head: int
    layers: tuple[int, ...]  # without routed experts
    experts: int

    @classmethod
    def of(cls, model: Model) -> "WeightSizes":
        """Looks at every tensor, so a missing or misshapen one is found before any is read."""
        spec = model.spec
        return cls(
            embedding=model.embedding().nbytes,
            head=sum(weight.nbytes for weight in model.head().values()),
            layers=tuple(sum(w.nbytes for w in model.layer(layer).values()) for layer in range(spec.layers)),
            experts=sum(expert.size for layer in spec.moe_layers() for expert in model.experts(layer)),
        )

    def for_layers(self, layers: range) -> int:
        ends = self.embedding * (layers.start == 0) + self.head * (layers.stop == len(self.layers))
        return ends + sum(self.layers[layers.start : layers.stop])


@dataclass
class Budget:
    """One GPU, or the host."""

    name: str
    capacity: int
    fixed: int = 0  # all but KV pages
    per_token: int = 0  # of KV

    @property
    def kv_tokens(self) -> int:
        """How many fit."""
        return (self.capacity - self.fixed) // self.per_token if self.per_token else 2**62


def budgets(plan: DeploymentPlan, sizes: WeightSizes, hardware: Hardware) -> list[Budget]:
    experts = sizes.experts + _expert_scratch_bytes(plan)
    host = Budget("the host", hardware.memory_bytes, _PROCESSES + plan.object_store_bytes + experts)
    gpus = {gpu: Budget(f"GPU {i}", gpu.free_bytes) for i, gpu in enumerate(hardware.gpus)}
    for index, stage in enumerate(plan.stages):
        budget = gpus[stage.gpu] if stage.gpu else host
        budget.fixed += sizes.for_layers(stage.layers) + _activation_bytes(plan, stage.gpu is not None)
        budget.per_token += len(stage.layers) * plan.model.attention.cache_bytes_per_token
        if stage.gpu:
            budget.fixed += _CUDA_CONTEXT + gpu_workspace_bytes(plan.model.attention, plan.attention_limits(index))
    return [*gpus.values(), host]


def _expert_scratch_bytes(plan: DeploymentPlan) -> int:
    """Inputs on every shard and inner activations across them, each as float32 and in both int8 encodings."""
    spec = plan.model
    return 7 * plan.max_tokens * (len(plan.shards) * spec.hidden + spec.routing.top_k * spec.expert_width)


def _activation_bytes(plan: DeploymentPlan, on_gpu: bool) -> int:
    """The float32 tensors alive at once in the widest block, and the logits."""
    spec, attention = plan.model, plan.model.attention
    if isinstance(attention, MlaSpec):
        assert spec.latent_heads
        per_head = 2 * attention.rank + attention.rope_dim + spec.latent_heads.key_dim + spec.latent_heads.value_dim
        attending = attention.heads * per_head
    else:
        attending = (3 * attention.heads + 2 * attention.kv_heads) * attention.head_dim
    feeding = 3 * max(spec.shared_width, spec.dense_width if spec.dense_layers else 0)
    per_token = 3 * spec.hidden + max(attending, feeding)
    # A GPU's captures share their memory. On the CPU, each keeps every tensor of every layer.
    captured = plan.captured_sequences if on_gpu else sum(range(plan.captured_sequences + 1))
    rows = plan.max_tokens + captured * (1 if on_gpu else 2 * spec.layers)
    return 4 * (rows * per_token + (plan.max_sequences + captured) * spec.vocab_size)
