"""Why a model is refused on the hardware at hand."""

from collections.abc import Iterator, Sequence
from typing import Any

from ktray.errors import PlanError, format_bytes
from ktray.planner.memory import Budget, Memory
from ktray.planner.plan import DeploymentPlan, counted
from ktray.settings import as_options

_MOST_NAMED = 4  # of the places in a cluster that are short


class LacksHardware(PlanError):
    """More nodes, GPUs or memory could cure it."""


class DoesNotFit(LacksHardware):
    """`way_out` holds changes to the settings that are known to make it fit, if any do."""

    plan: DeploymentPlan
    way_out: dict[str, Any]


def does_not_fit(
    plan: DeploymentPlan, memory: Memory, way_out: dict[str, Any], hosts: int, unusable_gpus: Sequence[str]
) -> DoesNotFit:
    reasons = [_shortfall(budget) for budget in memory.limits if budget.left < 0]
    if hosts > 1:
        if len(reasons) > _MOST_NAMED:
            reasons[_MOST_NAMED - 1 :] = [f"{len(reasons) - _MOST_NAMED + 1} more are short"]
        used = f"{len(plan.hosts)} of the cluster's {counted(hosts, 'node')}"
        reasons.append(f"on {used} the model needs {' and '.join(_totals(memory))} in all")
    reasons += unusable_gpus
    reasons.append(f"it fits with {' '.join(as_options(way_out))}" if way_out else "use a smaller quant or model")
    refusal = DoesNotFit("; ".join(reasons))
    refusal.plan, refusal.way_out = plan, way_out
    return refusal


def lacking_bytes(budgets: Sequence[Budget]) -> int:
    return sum(max(0, -budget.left) for budget in budgets)


def _totals(memory: Memory) -> Iterator[str]:
    for kind, budgets in {"GPU memory": memory.gpus, "RAM": memory.hosts, "pinnable memory": memory.pinned}.items():
        if lacking := lacking_bytes(budgets):
            yield f"{format_bytes(lacking)} more {kind}"


def _shortfall(budget: Budget) -> str:
    kv = f", {format_bytes(budget.kv)} of it for KV," if budget.kv else ""
    return (
        f"{budget.name} is {format_bytes(-budget.left)} short: it needs {format_bytes(budget.used)}{kv} "
        f"and has {format_bytes(budget.capacity)}"
    )
