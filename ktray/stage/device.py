"""Chooses the back ends for a stage's device. The GPU's are imported only when there is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from ktray.attention.base import Attention
from ktray.attention.cpu import CpuAttention
from ktray.errors import PlanError
from ktray.exchange.mailbox import Mailbox
from ktray.experts.client import CpuExpertClient, ExpertClient, ExpertExchange, NoExperts
from ktray.experts.shard import pool_cpus
from ktray.models.model import Model
from ktray.ops.base import Ops
from ktray.ops.cpu import CpuOps
from ktray.planner.plan import DeploymentPlan
from ktray.weights.pages import loading
from ktray.weights.quant import F16, F32

_NO_GPU_WAY_OUT = "install ktray[cuda], or use --device cpu"


@dataclass(frozen=True)
class Device:
    ops: Ops
    attention: Attention
    exchange: ExpertExchange  # with the experts in host memory
    experts: ExpertClient  # all of them
    own_experts: ExpertClient = field(default_factory=NoExperts)  # only those on the device, for warm-up
    notes: Sequence[str] = ()  # for the user


def open_device(plan: DeploymentPlan, stage: int, model: Model, mailboxes: list[Mailbox]) -> Device:
    """Builds or loads every kernel, so that a broken installation shows before any weight is read."""
    spec, limits = plan.attention, plan.attention_limits(stage)
    if plan.stages[stage].gpu is None:
        cpu = CpuOps(pool_cpus(plan.stages[stage].cpus, plan.stages[stage].binds), shares_cores=True)
        if any(shard.idlers for shard in plan.shards if shard.host == plan.stages[stage].host):
            cpu.pool.start_idlers()
        client = CpuExpertClient(mailboxes, cpu)
        return Device(cpu, CpuAttention(cpu, spec, limits), client, client)

    if not torch.cuda.is_available():
        cause = "the NVIDIA driver is too old for it" if torch.version.cuda else "it was built without CUDA"
        raise PlanError(f"torch {torch.__version__} cannot use the GPU, as {cause}; {_NO_GPU_WAY_OUT}")
    try:
        from ktray.attention.gpu import GpuAttention
        from ktray.experts.gpu.exchange import GpuExchange
        from ktray.experts.gpu.mailboxes import CudaMailboxes
        from ktray.experts.gpu.probe import measure_gpu
        from ktray.ops.cuda import CudaOps

        gpu = CudaOps()
        # Routers become F32, and the key half of a fused latent projection may become F16.
        gpu.prepare({F32, F16, *model.types(plan.stages[stage].layers)})
        rates = measure_gpu(gpu.device)
        attention = GpuAttention(gpu, spec, limits)
    except ModuleNotFoundError as error:
        raise PlanError(f"a GPU stage needs the package {error.name}; {_NO_GPU_WAY_OUT}") from None
    shards = CudaMailboxes(mailboxes, plan.captured_sequences, plan.settings.cuda_registration, not plan.shares_cores)
    in_host = {layer: model.experts(layer) for layer in plan.host_layers_of(stage)}
    own_shards = [plan.shards[number] for number in plan.shards_of(stage)]
    shard_cpus = [cpu for shard in own_shards for cpu in pool_cpus(shard.cpus, shard.binds)]
    exchange = GpuExchange(gpu, shards, in_host, plan.gpu_share(stage), rates, shard_cpus)
    return Device(gpu, attention, exchange, exchange, notes=attention.notes)


def with_experts(device: Device, model: Model, layers: Sequence[int], progress: Callable[[float], None]) -> Device:
    """Puts the routed experts of these layers on the GPU."""
    from ktray.experts.resident import ResidentExperts

    resident = ResidentExperts(device.ops, device.experts)
    resident.prepare({weight.type for layer in layers for weight in model.experts(layer)[0]})
    for done, layer in enumerate(layers, 1):
        experts = model.experts(layer)
        with loading([weight for expert in experts for weight in expert], copies_all=True):
            resident.add_layer(layer, experts)
        progress(done / len(layers))
    return replace(device, experts=resident, own_experts=resident.alone())
