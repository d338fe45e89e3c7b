"""Whether a plan's mailboxes and activations fit Ray's object store, and whether the store fits /dev/shm.

A store that /dev/shm cannot hold is a mapped file on disk. It works, but Linux keeps writing it out, and the GPU's
driver may refuse to pin it. So chunks are kept small enough for /dev/shm, unless even the smallest are too large.
"""

from collections.abc import Iterator
from dataclasses import replace

from ktray.errors import format_bytes
from ktray.planner.cluster import Cluster
from ktray.planner.hardware import Hardware
from ktray.planner.plan import RAY_OBJECT_BYTES, DeploymentPlan

_SHM_SHARE = 0.9  # Ray takes no more of what is free in /dev/shm
_MORE_SHM = "docker run --shm-size, or an emptyDir with `medium: Memory` on Kubernetes"


def with_store_limit(plan: DeploymentPlan, cluster: Cluster) -> DeploymentPlan:
    """Where ktray is still to start Ray, it limits the store to /dev/shm if `plan` fits there."""
    room = _room_in_shm(plan, cluster.named(plan.hosts)[0])
    return replace(plan, object_store_limit=room) if room and _fits(plan, 0, room) else plan


def short_store(plan: DeploymentPlan, cluster: Cluster) -> tuple[int, int] | None:
    """The first of the plan's hosts whose store is too small for it, and that store's size."""
    for index, host in enumerate(cluster.named(plan.hosts)):
        if (size := host.object_store_bytes or plan.object_store_limit) and not _fits(plan, index, size):
            return index, size
    return None


def smaller_chunks_note(larger: DeploymentPlan, chunk: int, cluster: Cluster) -> str:
    short = short_store(larger, cluster)
    assert short
    index, size = short
    store = cluster.locate("Ray's object store", cluster.named(larger.hosts)[index])
    return (
        f"{store} has {format_bytes(size)}, which limits chunks to {chunk} tokens and slows long prompts; chunks of "
        f"{larger.max_tokens} need {_shm_needed(larger, index)} for the store and in /dev/shm ({_MORE_SHM})"
    )


def on_disk_notes(plan: DeploymentPlan, cluster: Cluster) -> Iterator[str]:
    for index, host in enumerate(cluster.named(plan.hosts)):
        if host.object_store_on_disk or (_room_in_shm(plan, host) is not None and not plan.object_store_limit):
            yield (
                f"{cluster.locate('/dev/shm', host)} has only {format_bytes(host.shm_bytes or 0)} free, so Ray's "
                f"object store is a file on disk, which is slower; give it {_shm_needed(plan, index)} ({_MORE_SHM})"
            )


def _room_in_shm(plan: DeploymentPlan, host: Hardware) -> int | None:
    """For each replica's part of a store that is yet to be made."""
    if host.object_store_bytes or host.shm_bytes is None:
        return None
    return int(_SHM_SHARE * host.shm_bytes) // plan.settings.most_replicas


def _fits(plan: DeploymentPlan, index: int, size: int) -> bool:
    """A small store leaves less for Ray's own objects, which Ray can put on disk when it runs out."""
    return plan.object_store_bytes_on(index) - RAY_OBJECT_BYTES + min(RAY_OBJECT_BYTES, size // 4) <= size


def _shm_needed(plan: DeploymentPlan, index: int) -> str:
    return format_bytes(plan.settings.most_replicas * plan.object_store_bytes_on(index) / _SHM_SHARE)
