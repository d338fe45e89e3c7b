"""The actors of one replica: starts and loads those that are missing, and brings all to rest after a failure."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any

import ray

from ktray.cluster.member import Member, all_of, finishes
from ktray.cluster.node import NodeActor
from ktray.cluster.placement import Placement, start_agent
from ktray.cluster.prefix_cache import DISK, DISK_OPTIONS, DiskActor, KVCacheManager
from ktray.cluster.reporter import Reporter
from ktray.cluster.shard_actor import ShardActor, ShardWork, shard_options
from ktray.cluster.stage_actor import StageActor, stage_options
from ktray.cluster.weight_guard import WeightGuard
from ktray.cluster.wiring import Wiring
from ktray.errors import UnavailableError
from ktray.experts.slices import SliceFile
from ktray.messages.pages import Held
from ktray.messages.progress import Note, Progress
from ktray.messages.rates import Rates, slowest, together
from ktray.scheduler.driver import Workers
from ktray.scheduler.metrics import Metrics

MANAGER = "the KV-cache manager"


class Crew:
    """A member that hangs is killed, so no call here waits for ever, and every failure is a death or an error."""

    def __init__(self, placement: Placement, metrics: Metrics, report: Reporter, failed: Callable[[str], None]) -> None:
        self._placement, self._plan = placement, placement.plan
        self._metrics, self._report, self._failed = metrics, report, failed
        self.members: dict[str, Member] = {}
        self.disk: Member | None = None  # nothing depends on it, and Ray restarts it
        self.wiring: Wiring | None = None
        self.rates: Rates | None = None
        self.weights = WeightGuard(placement)
        self._watchers: dict[Member, asyncio.Task[None]] = {}
        self._runs: dict[Member, asyncio.Task[None]] = {}
        self._slices: dict[int, SliceFile | None] = {}  # of shards that have copies, if their agent keeps them
        self._copying_hosts: set[int] = set()  # whose GPUs can pin the experts only once the shards have copied them
        self._load_seconds = math.inf  # for each call that loads; nothing is known of the first load's pace
        self._has_kv = False
        self._epoch = 0
        for host, site in enumerate(placement.sites):
            site.agent.host, site.agent.is_loaded = host, True
            self._enlist(site.agent)

    @property
    def stages(self) -> list[Member]:
        return [self.members[f"stage {index}"] for index in range(len(self._plan.stages))]

    @property
    def shards(self) -> list[Member]:
        return [self.members[f"expert shard {index}"] for index in range(len(self._plan.shards))]

    @property
    def agents(self) -> list[Member]:
        return [site.agent for site in self._placement.sites]

    async def assemble(self, held: list[Held]) -> Workers:
        """At first, and after `rest`. `held` stays cached unless a stage was lost."""
        plan, start = self._plan, time.monotonic()
        is_loading = await self._start_missing()
        for index, stage in enumerate(self.stages):
            await stage.call("connect_shards", [self.shards[shard].actor for shard in plan.shards_of(index)])
        new = [stage for stage in self.stages if not stage.is_loaded]
        loads = (self._load(stage, "load", self._report) for stage in new)
        await all_of(*loads, *map(self._load_experts, self._hosts()))
        measured = [self.rates or await self._measure_shards()]
        slices = await all_of(*(shard.vital("serve") for shard in self.shards))
        for index, (shard, file) in enumerate(zip(self.shards, slices, strict=True)):
            if file:
                self._slices[index] = None
                with contextlib.suppress(UnavailableError):
                    self._slices[index] = await self.agents[shard.host].call("keep", file)
        for stage in new:  # one at a time, because each measures the shards
            own = [slices[shard] for shard in plan.shards_of(self.stages.index(stage))]
            measured.append(await self._load(stage, "attach_experts", own, self._report))
            stage.is_loaded = True
        if not self.rates:
            self._load_seconds = plan.settings.step_timeout + time.monotonic() - start
        self.rates = slowest(measured)
        if is_loading:
            await self.weights.check_unreplaced(self._load)

        self._epoch += 1
        self.wiring = Wiring(plan, self.stages, self._epoch)
        await self.wiring.connect()
        await self.members[MANAGER].vital("restart", held if self._has_kv else None)
        for member in self.members.values():
            if member.fault:
                raise UnavailableError(member.fault)
            member.is_loaded = True
        self._has_kv = True
        self._runs = {stage: asyncio.create_task(self._run(stage)) for stage in self.stages}
        return self.wiring.workers(self.members[MANAGER], self.disk, self.weights, self._report)

    async def rest(self, seconds: float) -> list[str]:
        """Stops all work, within `seconds`, and ends the members that are broken. Returns their faults."""
        if self.wiring:
            self.wiring.close()
        running, self._runs = self._runs, {}
        stages = [member for member in self.members.values() if member.kind is StageActor]
        await all_of(*(self._within(seconds, stage, _halt_stage(stage, running.get(stage))) for stage in stages))
        # Only now, since a stage may be waiting for them. The rest need only show that they are alive.
        others = {m: "halt" if m.kind is ShardActor else "ping" for m in self.members.values() if m not in stages}
        await all_of(*(self._within(seconds, member, member.vital(method)) for member, method in others.items()))

        broken = [member for member in self.members.values() if member.fault or not member.is_loaded]
        for agent in filter(self.agents.__contains__, broken):
            await self._replace_agent(agent)
        broken += [stage for stage in self._streaming_from(broken) if stage not in broken]
        await all_of(*(self._dismiss(member) for member in broken if self.members.get(member.name) is member))
        return [member.fault for member in broken if member.fault]

    def close(self) -> None:
        for task in (*self._watchers.values(), *self._runs.values()):
            task.cancel()
        if self.wiring:
            self.wiring.close()
        self.weights.close()
        self._placement.release()

    async def _start_missing(self) -> bool:
        """Returns whether any of the new members reads the model's files."""
        plan, placement, started = self._plan, self._placement, [a for a in self.agents if not a.process]

        def start(name: str, kind: type, host: int, *arguments: Any, **options: Any) -> None:
            if name not in self.members:
                options |= placement.inside(host)
                started.append(self._enlist(Member(name, kind, host, placement.plan_on(host), *arguments, **options)))

        if plan.has_disk_tier and not self.disk:
            options = DISK_OPTIONS | placement.inside(0)
            # It gets the weights as they were before any load, so that on a restart it cannot take newer ones for them.
            files = await self.agents[0].call("weight_files", placement.sites[0].model_path)
            self.disk = Member(DISK, DiskActor, 0, placement.plan_on(0), files, self._report, **options)
        start(MANAGER, KVCacheManager, 0)
        for index, stage in enumerate(plan.stages):
            start(f"stage {index}", StageActor, stage.host, index, **stage_options(plan))
        for index, shard in enumerate(plan.shards):
            start(f"expert shard {index}", ShardActor, shard.host, index, **shard_options(plan))
        for member, process in zip(started, await all_of(*(each.vital("process") for each in started)), strict=True):
            member.process = process
        if is_loading := any(member.kind in (StageActor, ShardActor) for member in started):
            await self.weights.check_unreplaced(self._load)
        if not self.rates:
            refusals = await all_of(*(self._load(stage, "cannot_pin_model_file") for stage in self.stages))
            self._copying_hosts = {stage.host for stage in itertools.compress(self.stages, refusals)}
        new = ((index, shard) for index, shard in enumerate(self.shards) if not shard.is_loaded)
        copying = self._copying_hosts
        await all_of(*(self._load(shard, "open", self._slices.get(i), shard.host in copying) for i, shard in new))
        if self.disk and not self.disk.is_loaded:
            await self.disk.call("__ray_ready__")
            self.disk.is_loaded = True
        return is_loading

    async def _load(self, member: Member, method: str, *arguments: Any) -> Any:
        """One that hangs on a disk or a GPU would go on answering pings."""
        call = asyncio.ensure_future(member.vital(method, *arguments))
        try:
            if not await finishes(call, self._load_seconds):
                cause = f"{member.name} did not load within {self._load_seconds:.0f} s (--step-timeout)"
                member.fault = member.fault or cause
                self._kill(member)
            return await call
        finally:
            call.cancel()

    def _streaming_from(self, broken: list[Member]) -> Iterator[Member]:
        """The stages that map copies which no successor can inherit. Two sets of them might not fit the host."""
        names = {member.name for member in broken}
        lost = {shard for shard, file in self._slices.items() if not file and f"expert shard {shard}" in names}
        for index in range(len(self._plan.stages)):
            if self._plan.gpu_share(index).computes and lost.intersection(self._plan.shards_of(index)):
                yield from filter(None, [self.members.get(f"stage {index}")])

    def _hosts(self) -> Iterable[int]:
        return dict.fromkeys(shard.host for shard in self.shards)

    async def _load_experts(self, host: int) -> None:
        """In step, so that the shards share one read of each part of a layer."""
        plan, shards = self._plan, [shard for shard in self.shards if shard.host == host and not shard.is_loaded]
        layers, step = plan.layers_on(host) if shards else [], plan.experts_per_read
        task = f"Loading experts on {plan.hosts[host]}" if plan.hosts[1:] else "Loading experts"
        for done, layer in enumerate(layers, 1):
            # A start fails with its first fault, which should not have to wait for minutes of loading.
            if not self.rates and (fault := next(filter(None, (each.fault for each in self.members.values())), None)):
                raise UnavailableError(fault)
            for first in range(0, plan.model.routing.experts, step):
                part = slice(first, first + step)
                for method in ("add_experts", "drop_file_pages"):
                    await all_of(*(self._load(shard, method, layer, part) for shard in shards))
            await all_of(*(self._load(shard, "finish_layer", layer) for shard in shards))
            self._report(Progress(task, done / len(layers)))
        for note in filter(None, await all_of(*(self._load(shard, "placement_note") for shard in shards))):
            self._report(Note(f"on {plan.hosts[host]}, {note}" if plan.hosts[1:] else note))
        for shard in shards:
            shard.is_loaded = True

    async def _measure_shards(self) -> Rates:
        """Hosts take turns in a step, so their rates do not add up."""
        rates = dict(zip(self.shards, await all_of(*(shard.vital("measure") for shard in self.shards)), strict=True))
        return slowest([together([rates[s] for s in self.shards if s.host == host]) for host in self._hosts()])

    async def _run(self, stage: Member) -> None:
        try:
            cause = await stage.vital("run")
        except UnavailableError as error:
            cause = str(error)
        if stage in self._runs:
            self._failed(cause)

    def _enlist(self, member: Member) -> Member:
        async def watch() -> None:
            await member.watch(self._plan.settings.hang_timeout, self._count_work)
            assert member.fault
            self._failed(member.fault)
            self._kill(member)

        self.members[member.name], self._watchers[member] = member, asyncio.create_task(watch())
        return member

    def _count_work(self, work: ShardWork | None) -> None:
        """Only a shard answers a ping with anything."""
        if work:
            self._metrics.shard_seconds.labels(work.shard).inc(work.seconds)
            self._metrics.shard_bytes.labels(work.shard).inc(work.bytes_read)

    async def _within(self, seconds: float, member: Member, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.ensure_future(asyncio.gather(work, return_exceptions=True))  # an error is the member's fault
        if member.fault or not await finishes(task, seconds):
            member.fault = member.fault or f"{member.name} did not end its work within {seconds:.0f} s"
            self._kill(member)

    def _kill(self, member: Member) -> None:
        """So that all who wait for it hear of its death. Ray alone would give a stopped process some seconds."""
        ray.kill(member.actor)
        if member.process and not (agent := self.agents[member.host]).fault:
            agent.actor.end.remote(member.process)

    async def _replace_agent(self, old: Member) -> None:
        site = self._placement.sites[old.host]
        self._retire(old)
        site.agent = self._enlist(start_agent(site.offer, old.host))
        self._slices |= {shard: None for shard in self._slices if self._plan.shards[shard].host == old.host}
        if old.process:
            await site.agent.vital("end", old.process)
        if not await site.agent.vital("claim", self._plan.bound_cpus(old.host)):
            self._report(Note(f"Another deployment took this one's cores while {old.name} was away; both will be slow"))
        site.agent.is_loaded = True

    async def _dismiss(self, member: Member) -> None:
        self._has_kv &= member.kind is not StageActor
        if member.process:
            await self.agents[member.host].call("end", member.process)
        self._retire(member)

    def _retire(self, member: Member) -> None:
        ray.kill(member.actor)
        self._watchers.pop(member).cancel()
        del self.members[member.name]
        self._metrics.restarts.labels("agent" if member.kind is NodeActor else member.name).inc()


async def _halt_stage(stage: Member, run: Awaitable[None] | None) -> None:
    if stage.is_loaded:
        await stage.vital("halt")
        if run:
            await run
        await stage.vital("disconnect")
