"""The hosts that a plan may use, and what messages call them."""

from collections.abc import Iterable

from ktray.planner.hardware import Gpu, Hardware


class Cluster(tuple[Hardware, ...]):
    """Earlier hosts win ties. Their names and their GPUs' uuids are unique."""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for host in self for gpu in host.gpus)

    def named(self, names: Iterable[str]) -> list[Hardware]:
        by_name = {host.name: host for host in self}
        return [by_name[name] for name in names]

    def label(self, host: Hardware) -> str:
        return f"node {host.name}" if len(self) > 1 else "the host"

    def locate(self, part: str, host: Hardware) -> str:
        return f"{part} on {host.name}" if len(self) > 1 else part
