"""Refuses settings that no hardware could satisfy."""

from ktray.attention.spec import PAGE_SIZE, pages_for
from ktray.errors import PlanError
from ktray.models.spec import ModelSpec
from ktray.planner.plan import counted
from ktray.settings import Settings, parse_counts, parse_ranges


def check_settings(settings: Settings, spec: ModelSpec) -> None:
    context, kv_tokens, limit = settings.context_length, settings.kv_tokens, spec.context_length
    if context and context > limit:
        raise PlanError(f"--context-length {context} is beyond the model's limit of {limit}; see --rope-scaling")
    if context and kv_tokens and context > pages_for(kv_tokens) * PAGE_SIZE:
        raise PlanError(
            f"--context-length {context} does not fit a pool of --kv-tokens {kv_tokens}; "
            "lower the first or raise the second"
        )
    stages = settings.stage_count or spec.layers
    if stages > spec.layers:
        raise PlanError(f"--stages {stages} is more than the model's {spec.layers} layers")
    named = parse_ranges(settings.gpu_expert_layers or "", "layer")
    if named and max(named) >= spec.layers:
        raise PlanError(f"--gpu-expert-layers names layer {max(named)}, but the last is {spec.layers - 1}")
    if settings.layer_split and (total := sum(parse_counts(settings.layer_split))) != spec.layers:
        raise PlanError(f"--layer-split adds up to {total} layers, but the model has {spec.layers}")
    if (settings.nodes or 0) > (most := stages + min(stages, len(spec.moe_layers()))):
        given = counted(stages, "stage" if settings.stage_count else "layer")
        raise PlanError(
            f"--nodes {settings.nodes} is more than the {most} that {given} can use, as a stage runs on one node "
            f"and has its experts on one; lower it{', or ask for more stages' * bool(settings.stage_count)}"
        )
