"""Finds nodes for one replica, plans for their hardware, and reserves what the plan needs."""

import asyncio
import random
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from ktray.cluster.failures import answer_of, root_cause
from ktray.cluster.member import Member, all_of
from ktray.cluster.node import NODE_OPTIONS, NodeActor
from ktray.cluster.offers import NodesBusy, Offer, make_offers
from ktray.cluster.reporter import Reporter
from ktray.errors import ModelError, UnavailableError
from ktray.messages.progress import Note, Waiting
from ktray.planner.hardware import Hardware, probe_gpus
from ktray.planner.plan import DeploymentPlan
from ktray.planner.planner import LacksHardware
from ktray.settings import Settings
from ktray.weights.locate import is_hub_id

_RESERVATION_SECONDS = 10  # the resources were free a moment ago, so another replica was quicker
_RETRY_SECONDS = 3
_PROBE_SECONDS = 180
_EXIT_SECONDS = 30  # that a replica takes to go once it has drained
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "hugetlbfs")


@dataclass
class Site:
    """One node that a replica may use."""

    offer: Offer
    agent: Member
    hardware: Hardware  # cut down to the offer
    bundle: int = 0
    model_path: Path = Path()


@dataclass(frozen=True)
class Placement:
    plan: DeploymentPlan
    group: PlacementGroup
    sites: list[Site]  # one for each of the plan's hosts

    def plan_on(self, host: int) -> DeploymentPlan:
        """Each node has its own download of a model."""
        return replace(self.plan, model_path=self.sites[host].model_path)

    def inside(self, host: int) -> dict[str, Any]:
        """The group holds the resources. Its actors ask for none, as the plan gives each its cores and its GPU."""
        return {"scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, self.sites[host].bundle)}

    def lost_node(self) -> str | None:
        alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        return next((site.offer.name for site in self.sites if site.offer.node not in alive), None)

    def release(self) -> None:
        """Removing the group ends every actor in it. The agents go first, as its next holder will want their cores."""
        _dismiss(self.sites)
        remove_placement_group(self.group)


def start_agent(offer: Offer, host: int = 0) -> Member:
    here = NodeAffinitySchedulingStrategy(offer.node, soft=False)
    return Member(f"the agent on {offer.name or 'the node'}", NodeActor, host, scheduling_strategy=here, **NODE_OPTIONS)


async def place(settings: Settings, replicas: int, report: Reporter) -> Placement:
    """Nodes may still be joining, or a replica draining, so it waits a while for what it lacks."""
    start, reported = time.monotonic(), ""
    while True:
        try:
            return await _place_now(settings, replicas, report)
        except LacksHardware as lack:
            seconds = max(settings.cluster_wait, (settings.drain_timeout + _EXIT_SECONDS) * isinstance(lack, NodesBusy))
            if time.monotonic() >= start + seconds:
                raise LacksHardware(f"after {seconds:g} s (--cluster-wait), {lack}") from None
            if str(lack) != reported:
                report(Waiting(reported := str(lack)))
        await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))


async def cluster_hardware(settings: Settings) -> list[Hardware]:
    """What one replica would be offered if nothing else ran on the cluster."""
    sites, _ = await _survey(settings, settings.most_replicas, idle=True)
    _dismiss(sites)
    return [replace(site.hardware, taken_cpus=frozenset()) for site in sites]


async def _survey(settings: Settings, replicas: int, idle: bool = False) -> tuple[list[Site], list[str]]:
    """With the reasons why other nodes are of no use."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted(await asyncio.to_thread(ray.nodes), key=lambda node: (node["NodeID"] != here, node["NodeID"]))
    free = {node["NodeID"]: node["Resources"] for node in nodes} if idle else available_resources_per_node()
    offers, reasons = make_offers(settings, replicas, nodes, free)
    agents = [*map(start_agent, offers)]
    found = await asyncio.gather(*(_probe(agent, settings.model) for agent in agents), return_exceptions=True)
    sites, errors = [], []
    for offer, agent, hardware in zip(offers, agents, found, strict=True):
        if isinstance(hardware, Hardware):
            sites.append(Site(offer, agent, offer.cut(hardware)))
        else:
            ray.kill(agent.actor)
            errors.append(hardware)
            reasons.append(f"on {offer.name}, {hardware}" if offer.name else str(hardware))
    if not sites:
        has_no_model = len(errors) == len(reasons) and all(isinstance(root_cause(e), ModelError) for e in errors)
        raise (ModelError if has_no_model else LacksHardware)("; ".join(reasons))
    return sites, reasons


async def _probe(agent: Member, model: str) -> Hardware:
    try:
        async with asyncio.timeout(_PROBE_SECONDS):
            return await agent.call("__ray_call__", _with_object_store, await agent.call("probe", model))
    except TimeoutError:
        raise UnavailableError(f"a look at the hardware and at {model} took over {_PROBE_SECONDS} s") from None


def _with_object_store(_: NodeActor, hardware: Hardware) -> Hardware:
    """Runs in the agent, which has the store mapped. Ray tells neither where that is, nor that it was cut down."""
    store = re.search(r"^(\w+)-(\w+) .*? (/.*)/plasma\w+ \(deleted\)$", Path("/proc/self/maps").read_text(), re.M)
    if not store:
        return hardware
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = Path(store[3])
    kind = next((file_systems[parent] for parent in (folder, *folder.parents) if parent in file_systems), None)
    size = int(store[2], 16) - int(store[1], 16)
    return replace(hardware, object_store_bytes=size, object_store_on_disk=kind not in _MEMORY_FILE_SYSTEMS)


async def _place_now(settings: Settings, replicas: int, report: Reporter) -> Placement:
    surveyed, reasons = await _survey(settings, replicas)
    group = None
    try:
        plan, sites, needs = await _plan(settings, surveyed, reasons)
        _dismiss([site for site in surveyed if site not in sites])
        bundles = [
            site.offer.bundle(settings, any(s.host == host for s in plan.stages), need / site.hardware.memory_bytes)
            for host, (site, need) in enumerate(zip(sites, needs, strict=True))
        ]
        group = placement_group(bundles, bundle_label_selector=[{"ray.io/node-id": s.offer.node} for s in sites])
        if not await asyncio.to_thread(group.wait, _RESERVATION_SECONDS):
            raise NodesBusy(f"{bundles} were no longer free when they were to be reserved")
        if is_hub_id(settings.model):
            report(Note(f"Downloading {settings.model}, unless the {'nodes have' if sites[1:] else 'node has'} it"))
        before = [site.hardware for site in sites]
        await all_of(*(_move_in(site, bundle, group, settings) for bundle, site in enumerate(sites)))
        # A plan made from a download's stand-ins must not run: they lack Llama 3's RoPE frequencies.
        if plan.model_path != sites[0].model_path or before != [site.hardware for site in sites]:
            plan, sites, _ = await _plan(settings, sites, [])
        plan, sites = await _claim_cores(settings, plan, sites)
        _dismiss([site for site in surveyed if site not in sites])
        return Placement(plan, group, sites)
    except BaseException:
        _dismiss(surveyed)
        if group:
            remove_placement_group(group)
        raise


async def _plan(
    settings: Settings, sites: list[Site], reasons: list[str]
) -> tuple[DeploymentPlan, list[Site], list[int]]:
    """With the sites that it uses, and their memory."""
    try:
        plan, needs = await sites[0].agent.call("plan", settings, [site.hardware for site in sites])
    except UnavailableError as error:
        if isinstance(root_cause(error), LacksHardware):
            raise (NodesBusy if reasons else LacksHardware)("; ".join([str(error), *reasons])) from None
        raise
    by_name = {site.offer.name: site for site in sites}
    return plan, [by_name[name] for name in plan.hosts], needs


async def _move_in(site: Site, bundle: int, group: PlacementGroup, settings: Settings) -> None:
    """Ray shows a task only the GPUs that it holds."""
    site.bundle, site.model_path = bundle, await site.agent.call("locate", settings.model)
    if 0 < (gpus := group.bundle_specs[bundle].get("GPU", 0)) < site.offer.total["GPU"]:
        inside = PlacementGroupSchedulingStrategy(group, bundle)
        task = ray.remote(probe_gpus).options(num_cpus=0, num_gpus=gpus, scheduling_strategy=inside, max_retries=0)
        site.hardware = replace(site.hardware, gpus=await answer_of("the look at the GPUs", task.remote()))


async def _claim_cores(
    settings: Settings, plan: DeploymentPlan, sites: list[Site]
) -> tuple[DeploymentPlan, list[Site]]:
    """Plans again whenever another deployment, or another node on the same machine, has claimed a core first."""
    while True:
        for host, site in enumerate(sites):
            if not await site.agent.call("claim", plan.bound_cpus(host)):
                await asyncio.sleep(random.uniform(0, 0.3))
                site.hardware = replace(site.hardware, taken_cpus=await site.agent.call("taken", site.hardware.cpus))
                break
        else:
            return plan, sites
        plan, sites, _ = await _plan(settings, sites, [])


def _dismiss(sites: list[Site]) -> None:
    for site in sites:
        ray.kill(site.agent.actor)
