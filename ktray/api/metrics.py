"""The families of every replica, and the router's own, as one Prometheus text."""

import asyncio
from collections.abc import Iterable
from itertools import chain

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ktray.api.ledger import Counts
from ktray.api.models import Models

MEDIA_TYPE = "text/plain; version=0.0.4"


async def exposition(models: Models, counts: Counts) -> bytes:
    of_engines, ready = await asyncio.gather(asyncio.gather(*(model.metrics() for model in models)), _ready(models))
    families = [*chain.from_iterable(of_engines), ready, _requests(counts)]
    # Many replicas' histograms are thousands of lines, for which streams should not wait.
    return await asyncio.to_thread(generate_latest, _Merged(families))


async def _ready(models: Models) -> Metric:
    family = GaugeMetricFamily("ktray:replicas_ready", "Replicas that take requests.", labels=["model_name"])
    for model, health in zip(models, await asyncio.gather(*(model.engine.health() for model in models)), strict=True):
        family.add_metric([model.name], health.replicas)
    return family


def _requests(counts: Counts) -> Metric:
    labels = ["handler", "status"]
    family = CounterMetricFamily("ktray:http_requests_total", "HTTP requests that have ended.", labels=labels)
    for (handler, status), count in sorted(counts.items()):
        family.add_metric([handler, str(status)], count)
    return family


class _Merged:
    """A collector. The format allows one HELP and one TYPE for a name, with all of its samples together."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._by_name: dict[str, Metric] = {}
        for family in families:
            empty = Metric(family.name, family.documentation, family.type)
            self._by_name.setdefault(family.name, empty).samples += family.samples

    def collect(self) -> Iterable[Metric]:
        return self._by_name.values()
