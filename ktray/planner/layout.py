"""Lays a model out on a team of hosts, whether or not their memory is enough."""

from dataclasses import replace

from ktray.attention.spec import PAGE_SIZE
from ktray.attention.workspace import check_supported
from ktray.errors import format_bytes
from ktray.models.model import Model
from ktray.ops.routing import check_gpu_routing
from ktray.planner.cards import card_label, stage_seats, usable_cards
from ktray.planner.cluster import Cluster
from ktray.planner.layers import even_split
from ktray.planner.memory import measure_plan
from ktray.planner.plan import DeploymentPlan
from ktray.planner.refusals import LacksHardware
from ktray.planner.seats import Seat, seated, with_layers
from ktray.planner.spare import with_given_cache
from ktray.planner.spread import Spreader
from ktray.planner.teams import Team, gpu_expert_layers
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings

DEFAULT_CHUNK = 512
_READ_BYTES = 512 << 20


def lay_out(
    settings: Settings, model: Model, sizes: WeightSizes, team: Team, cluster: Cluster, pages: int
) -> DeploymentPlan:
    """Unless the number of stages is given, cards that are unusable, or too full for a single layer, are left out."""
    cards, notes = usable_cards(settings, team.stage_hosts, cluster)
    blank = _blank_plan(settings, model, sizes, pages, bool(cards))
    while True:
        seats = _with_even_split(blank, stage_seats(settings, cards, team.stage_hosts, model.spec.layers), cluster)
        plan = seated(blank, seats, cluster)
        if settings.stage_count or len(cards) < 2:
            break
        budgets = zip(seats, measure_plan(plan, *cluster).gpus, strict=True)
        full = {seat.gpu: budget.capacity for seat, budget in budgets if len(seat.layers) == 1 and budget.left < 0}
        if not full:
            break
        cards.remove(card := min((card for card in cards if card.gpu in full), key=lambda card: full[card.gpu]))
        notes.append(f"{card_label(card, cluster)} is left out: its {format_bytes(full[card.gpu])} hold no layer")
    if plan.host_expert_layers and not any(host.holds_experts for host in team.hosts):
        raise LacksHardware(_no_host_for_experts(plan, cluster))
    if len(team.hosts) > 1:
        plan = Spreader(blank, seats, team.hosts, cluster).plan()
    return with_given_cache(replace(plan, notes=(*notes, *plan.notes)))


def _blank_plan(settings: Settings, model: Model, sizes: WeightSizes, pages: int, has_gpus: bool) -> DeploymentPlan:
    spec, max_tokens = model.spec, min(settings.chunk_size or DEFAULT_CHUNK, pages * PAGE_SIZE)
    on_gpu, notes = gpu_expert_layers(settings, spec), []
    if on_gpu and not has_gpus:
        notes.append("no GPU is in use, so the experts of --gpu-expert-layers run on the CPU like the rest")
        on_gpu = ()
    plan = DeploymentPlan(
        settings=settings,
        model_path=model.checkpoint.path,
        model=spec,
        sizes=sizes,
        stages=(),
        shards=(),
        shares_cores=False,
        gpu_expert_layers=on_gpu,
        experts_per_read=max(1, spec.routing.experts * _READ_BYTES // max(1, *sizes.experts)),
        context_length=settings.context_length or min(spec.context_length, pages * PAGE_SIZE),
        pages=pages,
        max_tokens=max_tokens,
        max_sequences=min(settings.max_batch_size, max_tokens, pages),
        notes=tuple(notes),
    )
    return replace(plan, ram_pages=(settings.cache_ram_bytes or 0) // plan.whole_page_bytes)


def _with_even_split(blank: DeploymentPlan, seats: list[Seat], cluster: Cluster) -> list[Seat]:
    plan = seated(blank, seats, cluster)
    if plan.distinct_gpus:
        check_supported(plan.attention)
        check_gpu_routing(plan.model.routing)
    return with_layers(seats, even_split(plan))


def _no_host_for_experts(plan: DeploymentPlan, cluster: Cluster) -> str:
    experts = format_bytes(sum(plan.sizes.experts[layer] for layer in plan.host_expert_layers))
    if any(host.holds_experts for host in cluster):
        nodes = plan.settings.nodes
        return f"--nodes {nodes} leaves no node that may hold the {experts} of experts; raise it, or leave it out"
    return (
        f"no node may hold the {experts} of experts, as all have the role stages; add one with the role experts or any"
    )
