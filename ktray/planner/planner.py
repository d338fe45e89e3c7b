"""Makes the deployment plan. What cannot fit is refused here, before a weight is read."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from ktray.errors import PlanError
from ktray.models.model import Model
from ktray.planner.cards import unusable_gpus
from ktray.planner.checks import check_settings
from ktray.planner.cluster import Cluster
from ktray.planner.fitting import Fitter, least_pages
from ktray.planner.fp8_keys import check_fp8_keys
from ktray.planner.hardware import Hardware
from ktray.planner.memory import Memory, measure_plan
from ktray.planner.notes import notes_on
from ktray.planner.object_store import with_store_limit
from ktray.planner.plan import DeploymentPlan
from ktray.planner.refusals import DoesNotFit, LacksHardware, does_not_fit
from ktray.planner.spare import spend_spare
from ktray.planner.teams import Teams
from ktray.planner.way_out import find_way_out
from ktray.planner.weights import WeightSizes
from ktray.settings import Settings

__all__ = ["DoesNotFit", "LacksHardware", "Planner", "hosts_for", "make_plan"]

_RAM_POOLS, _RAM_SHARE = 4, 1 / 4  # the prefix cache's default: so many KV pools, within that share of what is free


def make_plan(settings: Settings, model: Model, *hosts: Hardware) -> DeploymentPlan:
    return Planner(model, *hosts_for(settings, hosts)).plan(settings)


def hosts_for(settings: Settings, hosts: Iterable[Hardware]) -> list[Hardware]:
    return [host.without_gpus() if settings.device == "cpu" else host for host in hosts]


class Planner:
    def __init__(self, model: Model, *hosts: Hardware) -> None:
        """Each host has a name of its own, and earlier ones win ties."""
        self.model, self.cluster, self.sizes = model, Cluster(hosts), WeightSizes.of(model)

    def plan(self, settings: Settings) -> DeploymentPlan:
        check_settings(settings, self.model.spec)
        if settings.kv_dtype == "fp8":
            check_fp8_keys(self.model)
        fitter, plan = self._search(settings)
        plan = fitter.with_larger_chunks(with_store_limit(plan, self.cluster))
        plan = replace(plan, notes=(*plan.notes, *notes_on(plan, self.cluster)))
        return self._with_ram_cache(spend_spare(plan, self.cluster))

    def memory(self, plan: DeploymentPlan) -> Memory:
        return measure_plan(plan, *self.cluster)

    def host_bytes(self, plan: DeploymentPlan) -> list[int]:
        """The host memory that is planned on each of `plan.hosts`."""
        return [host.used for host in self.memory(plan).hosts]

    def _search(self, settings: Settings) -> tuple[Fitter, DeploymentPlan]:
        teams = Teams(settings, self.model.spec, self.sizes, self.cluster, least_pages(settings, self.model.spec))
        for team in teams.promising():
            with contextlib.suppress(PlanError):  # it may not hold for another team; if it does, the last raises it
                fitter = Fitter(self.model, self.sizes, team, self.cluster)
                if fitter.fits(plan := fitter.attempt(settings)):
                    return fitter, plan

        fitter = Fitter(self.model, self.sizes, teams.closest()[0], self.cluster)
        if fitter.fits(plan := fitter.attempt(settings)):
            return fitter, plan
        if not (memory := self.memory(plan)).fits:
            way_out = find_way_out(plan, self.model, self.cluster)
            raise does_not_fit(plan, memory, way_out, len(self.cluster), unusable_gpus(settings, self.cluster))
        idle = ", ".join(host.name for host in fitter.team.hosts if host.name not in plan.hosts)
        raise LacksHardware(
            f"--nodes {settings.nodes} is more than can be used: no stage or experts are left that {idle} could take; "
            f"lower it to {len(plan.hosts)}, or add nodes that can run a stage"
        )

    def _with_ram_cache(self, plan: DeploymentPlan) -> DeploymentPlan:
        """Each stage keeps its own layers of every page, so the host with the least room for its layers decides."""
        if plan.settings.cache_ram_bytes is not None:
            return plan
        pages = _RAM_POOLS * plan.pages
        for index, (host, budget) in enumerate(
            zip(self.cluster.named(plan.hosts), self.memory(plan).hosts, strict=True)
        ):
            if layers := len(plan.stage_layers_on(index)):
                free = max(0, min(budget.capacity, host.available_bytes or budget.capacity) - budget.used)
                pages = min(pages, int(_RAM_SHARE * free) // (layers * plan.page_bytes))
        return replace(plan, ram_pages=pages)
