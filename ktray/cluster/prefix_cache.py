"""The prefix cache on Ray: its two actors, and the calls that move pages between them and the stages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import ray

from ktray.cluster.failures import answer_of, explain
from ktray.cluster.member import Member, Watched
from ktray.cluster.reporter import Reporter
from ktray.kvcache.copier import Copier
from ktray.kvcache.disk.cache import open_disk_cache
from ktray.kvcache.disk.weights import WeightFiles
from ktray.kvcache.manager import PageManager
from ktray.kvcache.tiers import TierPlan
from ktray.messages.progress import Note
from ktray.planner.plan import DeploymentPlan

DISK = "the disk cache"
# Threads for a write, a read and searches. It keeps nothing in memory that matters, so it may start afresh.
DISK_OPTIONS = {"max_concurrency": 8, "max_restarts": 3}


class KVCacheManager(PageManager, Watched):
    """Hands out page numbers and indexes the prefix cache. It holds no KV."""

    def __init__(self, plan: DeploymentPlan) -> None:
        super().__init__(plan.pages, TierPlan.of(plan))

    def ping(self) -> None:
        """Returning is the answer."""


class DiskActor:
    """A process of its own, so that a slow disk holds up neither a stage nor the manager."""

    def __init__(self, plan: DeploymentPlan, weights: WeightFiles, report: Reporter) -> None:
        self._cache = open_disk_cache(plan, weights, lambda text: report(Note(text)))

    def find(self, keys: Sequence[bytes], used_at: int) -> list[bool]:
        return self._cache.find(keys, used_at)

    @ray.method(num_returns=2)
    def read(self, keys: Sequence[bytes]) -> tuple[int, np.ndarray]:
        """Two objects, so that the engine never fetches the pages."""
        pages = self._cache.read(keys)
        return len(pages), pages

    def write(self, keys: Sequence[bytes], positions: Sequence[int], used_at: int, *parts: np.ndarray) -> None:
        """Each part has one stage's layers."""
        self._cache.write(keys, positions, np.concatenate(parts, axis=1) if parts[1:] else parts[0], used_at)


def copier_for(plan: DeploymentPlan, stages: Sequence[Member], epoch: int, disk: Any, report: Reporter) -> Copier:
    def call_stage(stage: Member, method: str, *arguments: Any) -> Any:
        result = getattr(stage.actor, f"{method}_pages").remote(epoch, *arguments)
        return result if method == "fetch" else answer_of(stage.name, result)

    def call_disk(method: str, *arguments: Any) -> Any:
        return getattr(disk, method).remote(*arguments)

    def warn(error: BaseException) -> None:
        report(Note(f"{explain(error, DISK)}; requests go on without it until it answers again"))

    return Copier([partial(call_stage, stage) for stage in stages], call_disk, plan.pages_per_piece, warn)
