"""Keeps a replica from delivering or storing anything that it computed after its weight files were overwritten.

The check runs beside the stages and never holds up a step: results wait for a check that began after they arrived.
"""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import ray

from ktray.cluster.board import Board
from ktray.cluster.failures import MustReload
from ktray.cluster.fingerprint import Fingerprint, same_weights
from ktray.cluster.member import Member, all_of, finishes
from ktray.cluster.placement import Placement, Site
from ktray.errors import ModelError, UnavailableError
from ktray.weights.watch import ModelFiles, WeightWatch

RESTART_ADVICE = "restart the server, or under `serve deploy` remove the application and deploy it again"
# The pause between two checks, which keeps them to a few percent of one core.
_PAUSE_PER_FILE, _PAUSE_PER_OTHER_NODE, _LONGEST_PAUSE = 100e-6, 0.02, 0.1
_RETRY_SECONDS = 0.2


class WeightGuard:
    fingerprint: Fingerprint  # of the model that the deployment first loaded; `start` sets it

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.change: str | None = None  # which file has changed; once set, it stays
        self._nodes: list[_NodeFiles] = []
        self._next_check: asyncio.Task[bool] | None = None
        self._checking, self._pause, self._checked_at = asyncio.Lock(), 0.0, 0.0
        self._is_closed = False

    async def start(self, board: Board | None) -> None:
        """Refuses other weights than the deployment began with, since its router and its open streams rely on those."""
        settings, sites = self._placement.plan.settings, self._placement.sites
        found = await all_of(*(site.agent.call("identify", site.model_path) for site in sites))
        # An agent that hangs is killed within the hang timeout, so a longer silence is the file system's.
        patience = 2 * settings.hang_timeout
        self._nodes = [_NodeFiles(site, files, patience) for site, (files, _) in zip(sites, found, strict=True)]
        self._pause = min(_LONGEST_PAUSE, sum(node.pause for node in self._nodes))
        await self.check_unreplaced()
        self.fingerprint = board.first_fingerprint(found[0][1]) if board else found[0][1]
        for node, (_, own) in zip(self._nodes, found, strict=True):
            if not same_weights(own, self.fingerprint):
                raise ModelError(
                    f"{node.describe(settings.model)} differs from the model that this deployment first loaded; "
                    f"put those files there, or to serve these, {RESTART_ADVICE}"
                )

    async def check(self) -> bool:
        """Raises `MustReload` if mapped weights have been overwritten. Returns whether every node answered."""
        # All who ask meanwhile share one check, so it is kept out of the context that a client's disconnect cancels.
        self._next_check = self._next_check or asyncio.create_task(self._check(), context=contextvars.Context())
        has_answers = await asyncio.shield(self._next_check)
        if self.change:
            raise MustReload(self.change)
        return has_answers

    async def confirm(self) -> None:
        """Returns once everything that was computed so far is known to come from the weights that were loaded."""
        while not await self.check():
            if self._is_closed:
                raise UnavailableError("the replica has ended")
            await asyncio.sleep(_RETRY_SECONDS)

    async def check_unreplaced(self, call: Callable[..., Awaitable[Any]] = Member.call) -> None:
        """For before and after actors load, since they must open the files that the others have mapped.

        `call` calls a method of an agent.
        """
        for node in self._nodes:
            if path := await call(node.site.agent, "replaced", node.files):
                self.change = self.change or f"{node.describe(path)} has changed"
        await self.check()

    def close(self) -> None:
        self._is_closed = True

    async def _check(self) -> bool:
        async with self._checking:
            await asyncio.sleep(self._checked_at + self._pause - time.monotonic())
            self._next_check, has_answers = None, True
            for node in self._nodes:
                try:
                    if path := await node.overwritten():
                        self.change = self.change or f"{node.describe(path)} was overwritten"
                except UnavailableError:
                    has_answers = False
            self._checked_at = time.monotonic()
            return has_answers


class _NodeFiles:
    """The engine watches the files on its own node itself, and asks the agent about those on another."""

    def __init__(self, site: Site, files: ModelFiles, patience: float) -> None:
        self.site, self.files, self._patience = site, files, patience
        self._watch = WeightWatch(files) if site.offer.node == ray.get_runtime_context().get_node_id() else None
        self.pause = _PAUSE_PER_FILE * len(files.weights) + (0 if self._watch else _PAUSE_PER_OTHER_NODE)
        self._answer: asyncio.Future[Path | None] | None = None
        self._told: Member | None = None  # the agent that watches the files; its successor has to be told anew

    def describe(self, path: Path | str) -> str:
        return f"{path} on {self.site.offer.name}" if self.site.offer.name else str(path)

    async def overwritten(self) -> Path | None:
        """A file system that has stopped answering delivers no new bytes either, so requests go on without it."""
        if self._answer and not self._answer.done():
            return None
        self._answer = asyncio.ensure_future(self._ask())
        return self._answer.result() if await finishes(self._answer, self._patience) else None

    async def _ask(self) -> Path | None:
        if self._watch:
            return await asyncio.to_thread(self._watch.overwritten)
        if (agent := self.site.agent) is not self._told:
            await agent.call("watch", self.files)
            self._told = agent
        return await agent.call("overwritten")
