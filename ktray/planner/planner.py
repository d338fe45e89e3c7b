"""Makes the deployment plan. What cannot fit is refused here, before a weight is read."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.errors import PlanError, format_bytes
from ktray.experts.calls import call_layout
from ktray.experts.shard import ShardPlan
from ktray.models.model import Model
from ktray.planner.cores import plan_cores
from ktray.planner.hardware import Gpu, Hardware
from ktray.planner.memory import Budget, WeightSizes, budgets
from ktray.planner.plan import DeploymentPlan, StagePlan
from ktray.settings import Settings

DEFAULT_KV_TOKENS = 32768
_OWN_CORE_SPIN = 2e-3  # seconds; about one layer of the largest models


def make_plan(settings: Settings, model: Model, hardware: Hardware) -> DeploymentPlan:
    sizes = WeightSizes.of(model)
    context, kv_tokens = settings.context_length, settings.kv_tokens
    if context and context > model.spec.context_length:
        raise PlanError(f"--context-length {context} is beyond the model's limit of {model.spec.context_length}")
    if context and kv_tokens and context > pages_for(kv_tokens) * PAGE_SIZE:
        raise PlanError(
            f"--context-length {context} does not fit a pool of --kv-tokens {kv_tokens}; "
            "lower the first or raise the second"
        )

    plan = _lay_out(settings, model, hardware, sizes, kv_tokens or max(DEFAULT_KV_TOKENS, context or 0))
    while not kv_tokens:  # more than once, since a smaller pool may move a layer to another GPU
        fits = min(budget.kv_tokens for budget in budgets(plan, sizes, hardware)) // PAGE_SIZE
        pages = max(fits, pages_for(context or 1))
        if pages >= plan.pages:
            break
        plan = _lay_out(settings, model, hardware, sizes, pages * PAGE_SIZE)
        plan = replace(plan, notes=(*plan.notes, f"memory limits the KV pool to {plan.kv_tokens} tokens"))
    for budget in budgets(plan, sizes, hardware):
        _check(budget, plan)
    return plan


def _lay_out(
    settings: Settings, model: Model, hardware: Hardware, sizes: WeightSizes, kv_tokens: int
) -> DeploymentPlan:
    spec, pages = model.spec, pages_for(kv_tokens)
    max_tokens = min(settings.chunk_size, pages * PAGE_SIZE)
    gpus = _stage_gpus(settings, hardware, spec.layers)
    cores = plan_cores(settings, hardware, gpu_stages=sum(gpu is not None for gpu in gpus))

    kv_bytes = pages * PAGE_SIZE * spec.attention.cache_bytes_per_token
    shares = [gpu.free_bytes / gpus.count(gpu) if gpu else 1 for gpu in gpus]
    stage_cpus = tuple(dict.fromkeys(itertools.chain(*cores.shards)))
    stages = tuple(
        StagePlan(layers, gpu, () if gpu else stage_cpus)
        for layers, gpu in zip(_split_layers(sizes, kv_bytes, shares), gpus, strict=True)
    )
    shards = []
    for index, cpus in enumerate(cores.shards if spec.moe_layers() else ()):
        layout = call_layout(f"expert shard {index}", max_tokens, spec.hidden, spec.routing.top_k)
        layout = layout if cores.shared else replace(layout, spin=_OWN_CORE_SPIN)
        shards.append(ShardPlan(index, len(cores.shards), cpus, cores.shared, layout))
    return DeploymentPlan(
        settings=settings,
        model_path=model.checkpoint.path,
        model=spec,
        stages=stages,
        shards=tuple(shards),
        shares_cores=cores.shared,
        context_length=settings.context_length or min(spec.context_length, pages * PAGE_SIZE),
        pages=pages,
        max_tokens=max_tokens,
        max_sequences=min(settings.max_batch_size, max_tokens, pages),
        notes=(cores.note,) if cores.note else (),
    )


def _stage_gpus(settings: Settings, hardware: Hardware, layers: int) -> list[Gpu | None]:
    gpus = () if settings.device == "cpu" else hardware.gpus
    if settings.device == "cuda" and not gpus:
        raise PlanError("--device cuda needs an NVIDIA GPU, and nvidia-smi shows none; use --device cpu")
    count = settings.stages or min(len(gpus), layers) or 1
    if count > layers:
        raise PlanError(f"--stages {count} is more than the model's {layers} layers")
    gpus = gpus[:count]
    return [gpus[stage * len(gpus) // count] if gpus else None for stage in range(count)]


def _split_layers(sizes: WeightSizes, kv_bytes: int, shares: Sequence[float]) -> list[range]:
    """Runs of at least one layer, whose bytes are in proportion to `shares` as nearly as can be."""
    layers = len(sizes.layers)
    before = [sizes.for_layers(range(stop)) + stop * kv_bytes for stop in range(layers + 1)]
    cuts = [0]
    for stage in range(1, len(shares)):
        target = before[-1] * sum(shares[:stage]) / sum(shares)
        choices = range(cuts[-1] + 1, layers - (len(shares) - stage) + 1)
        cuts.append(min((abs(before[cut] - target), cut) for cut in choices)[1])
    return [range(start, stop) for start, stop in itertools.pairwise([*cuts, layers])]


def _check(budget: Budget, plan: DeploymentPlan) -> None:
    room = budget.capacity - budget.fixed
    if room < budget.per_token * PAGE_SIZE:
        raise PlanError(
            f"weights and buffers need {format_bytes(budget.fixed)} on {budget.name}, which has "
            f"{format_bytes(budget.capacity)}; use a smaller quant, a smaller --chunk-size, or more memory"
        )
    if plan.kv_tokens > budget.kv_tokens:
        option = "--kv-tokens" if plan.settings.kv_tokens else "--context-length"
        raise PlanError(
            f"{plan.kv_tokens} tokens of KV need {format_bytes(plan.kv_tokens * budget.per_token)}, and "
            f"{budget.name} has {format_bytes(room)} left; use {option} {budget.kv_tokens // PAGE_SIZE * PAGE_SIZE}"
        )
