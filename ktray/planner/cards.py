"""Which GPU, or which host's CPUs, each stage runs on."""

from collections.abc import Sequence

from ktray.errors import PlanError
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import OLDEST_CAPABILITY, Hardware
from ktray.planner.refusals import LacksHardware
from ktray.planner.seats import Seat
from ktray.settings import Settings


def usable_cards(settings: Settings, hosts: Sequence[Hardware], cluster: Cluster) -> tuple[list[Seat], list[str]]:
    """With a note on each of the others."""
    every = [Seat(host.name, gpu, host.name) for host in hosts for gpu in host.gpus if settings.device != "cpu"]
    cards = _in_turns(every, settings.stage_count)
    if settings.device == "cuda" and not cards:
        where = " on the nodes that may run stages" * (len(cluster) > 1)
        raise LacksHardware(f"--device cuda needs an NVIDIA GPU, and nvidia-smi shows none{where}; use --device cpu")
    usable = [card for card in cards if card.gpu and card.gpu.is_supported]
    old = [
        f"{card_label(card, cluster)} has compute capability {card.gpu.capability}, and ktray needs {OLDEST_CAPABILITY}"
        for card in cards
        if card.gpu and not card.gpu.is_supported
    ]
    lacks_any = settings.device == "cuda" and not usable
    if old and (settings.stage_count or lacks_any):
        refusal = LacksHardware if lacks_any else PlanError
        raise refusal(f"{old[0]}; choose other cards with CUDA_VISIBLE_DEVICES, or use --device cpu")
    return usable, [f"{reason}, so it is left out" for reason in old]


def card_label(card: Seat, cluster: Cluster) -> str:
    assert card.gpu
    (host,) = cluster.named([card.host])
    return cluster.locate(f"GPU {host.gpus.index(card.gpu)} ({card.gpu.name})", host)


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
