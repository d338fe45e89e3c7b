"""Which host holds the experts of each layer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ktray.planner.hardware import Hardware
from ktray.planner.seats import Seat


@dataclass
class _Lot:
    """Experts that stay together: those of one layer, or of a whole stage that may not be cut."""

    start: int  # its first layer
    size: int
    stage_host: str
    home: str | None = None


def house_experts(
    seats: Sequence[Seat], sizes: Mapping[int, int], rooms: Mapping[str, int], hosts: Sequence[Hardware], cut: bool
) -> list[Seat]:
    """Gives the `sizes` of each layer's experts to those `hosts`, whether or not their `rooms` are enough.

    If it may `cut`, a stage becomes one for each host that holds some of its experts.
    """
    lots, left = _lots(seats, sizes, cut), dict(rooms)
    for seat, own in zip(seats, lots, strict=True):
        if seat.host in left:
            _fill(seat.host, own, left)
    for own in sorted(lots, key=lambda own: -sum(lot.size for lot in own if lot.home is None)):
        _send_away(own, hosts, left)
    return [piece for seat, own in zip(seats, lots, strict=True) for piece in _pieces(seat, own)]


def employ(seats: Sequence[Seat], sizes: Mapping[int, int], rooms: Mapping[str, int], cut: bool) -> list[Seat]:
    """Gives as few experts as it can to each host in `rooms` that has nothing to do."""
    lots = _lots(seats, sizes, cut)
    for seat, own in zip(seats, lots, strict=True):
        for lot in own:
            lot.home = seat.expert_host
    every, stage_hosts = [*itertools.chain(*lots)], {seat.host for seat in seats}
    for host, room in rooms.items():
        homes = [lot.home for lot in every]
        spare = [lot for lot in reversed(every) if lot.home in stage_hosts or homes.count(lot.home) > 1]
        if spare and host not in stage_hosts and host not in homes:
            min(spare, key=lambda lot: (lot.size > room, lot.home == lot.stage_host)).home = host
    return [piece for seat, own in zip(seats, lots, strict=True) for piece in _pieces(seat, own)]


def _lots(seats: Sequence[Seat], sizes: Mapping[int, int], cut: bool) -> list[list[_Lot]]:
    lots = [[_Lot(layer, sizes[layer], seat.host) for layer in seat.layers if layer in sizes] for seat in seats]
    if cut:
        return lots
    return [[_Lot(first.start, sum(lot.size for lot in own), first.stage_host) for first in own[:1]] for own in lots]


def _fill(host: str, lots: Sequence[_Lot], left: dict[str, int]) -> None:
    for lot in lots:
        if lot.size > left[host]:
            break
        lot.home = host
        left[host] -= lot.size


def _send_away(lots: Sequence[_Lot], hosts: Sequence[Hardware], left: dict[str, int]) -> None:
    """To one host if one can take them all, and to hosts without GPUs first."""
    while waiting := [lot for lot in lots if lot.home is None]:
        total = sum(lot.size for lot in waiting)
        able = [host for host in hosts if left[host.name] >= waiting[0].size]
        if not able:  # the last host that took any is then the one that is short, which costs no further stage
            homes = [lot.home for lot in lots if lot.home is not None]
            short = homes[-1] if homes else max(left, key=left.__getitem__)
            for lot in waiting:
                lot.home = short
            left[short] -= total
            return
        best = min(able, key=lambda host: (left[host.name] < total, bool(host.gpus), -min(left[host.name], total)))
        _fill(best.name, waiting, left)


def _pieces(seat: Seat, lots: Sequence[_Lot]) -> Iterator[Seat]:
    """Layers without experts in host memory stay with the layer before them."""
    firsts = [next(group) for _, group in itertools.groupby(lots, lambda lot: lot.home)]
    if not firsts:
        yield seat
        return
    cuts = [seat.layers.start, *(lot.start for lot in firsts[1:]), seat.layers.stop]
    for lot, (start, stop) in zip(firsts, itertools.pairwise(cuts), strict=True):
        assert lot.home is not None
        yield seat._replace(expert_host=lot.home, layers=range(start, stop))
