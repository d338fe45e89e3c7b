"""Which GPU, or which host's CPUs, each stage runs on."""

from collections.abc import Sequence

from ktray.errors import PlanError
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Hardware
from ktray.planner.refusals import LacksHardware
from ktray.planner.seats import Seat
from ktray.settings import Settings


def usable_cards(settings: Settings, hosts: Sequence[Hardware], cluster: Cluster) -> tuple[list[Seat], list[str]]:
    """With a note on each GPU of the cluster that cannot be used."""
    every = [Seat(host.name, gpu, host.name) for host in hosts for gpu in host.gpus if settings.device != "cpu"]
    cards, notes = _in_turns(every, settings.stage_count), unusable_gpus(settings, cluster)
    usable = [card for card in cards if card.gpu and card.gpu.is_supported]
    has_any = any(host.usable_gpus for host in hosts)
    if settings.device == "cuda" and not has_any:
        where = " on the nodes that may run stages" * (len(cluster) > 1)
        cause = f"but {'; '.join(notes)}" if notes else f"and nvidia-smi shows none{where}"
        raise LacksHardware(f"--device cuda needs an NVIDIA GPU, {cause}; use --device cpu")
    if settings.stage_count and usable != cards:
        card = next(card for card in cards if card not in usable)
        raise PlanError(
            f"{_unusable(card, cluster)}; choose other cards with CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    if notes and not usable:
        notes.append("no GPU can be used, so the whole model runs on the CPU")
    return usable, notes


def unusable_gpus(settings: Settings, cluster: Cluster) -> list[str]:
    notes = []
    for host in (host for host in cluster if host.runs_stages and settings.device != "cpu"):
        notes += [_unusable(Seat(host.name, gpu, host.name), cluster) for gpu in host.gpus if not gpu.is_supported]
        notes += [f"on {host.name}, {note}" if len(cluster) > 1 else note for note in host.gpu_notes]
    return notes


def card_label(card: Seat, cluster: Cluster) -> str:
    assert card.gpu
    (host,) = cluster.named([card.host])
    return cluster.locate(f"GPU {host.gpus.index(card.gpu)} ({card.gpu.name})", host)


def _unusable(card: Seat, cluster: Cluster) -> str:
    assert card.gpu
    return f"{card_label(card, cluster)} cannot be used: {card.gpu.problem}"


def stage_seats(settings: Settings, cards: Sequence[Seat], hosts: Sequence[Hardware], layers: int) -> list[Seat]:
    """One on each card, or without cards on each host. More stages than that share them."""
    places = cards or [Seat(host.name, None, host.name) for host in hosts]
    count = settings.stage_count or min(len(places), layers)
    places = _in_turns(places, count)
    return [places[stage * len(places) // count] for stage in range(count)]


def _in_turns(seats: Sequence[Seat], count: int | None) -> list[Seat]:
    """So many of them, in order. Each host gives one before any gives another."""
    hosts = [seat.host for seat in seats]
    turns = sorted(range(len(seats)), key=lambda index: hosts[:index].count(hosts[index]))
    return [seats[index] for index in sorted(turns[:count])]
