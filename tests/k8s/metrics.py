"""What the dashboard asks for, and what docs/observability.md promises."""

import json
import re
from typing import NamedTuple

from tests.k8s.programs import K8S, ROOT

PAGE = (ROOT / "docs/observability.md").read_text()
DASHBOARD = json.loads((K8S / "grafana/ktray.json").read_text())


class Metric(NamedTuple):
    type: str
    labels: set[str]


def documented():
    of_replicas, of_router = PAGE.split("The router adds these:")
    return {
        name: Metric(kind, {*re.findall(r"\w+", labels), *common})
        for text, common in [(of_replicas, ["model_name", "engine"]), (of_router, [])]
        for name, kind, labels in re.findall(r"^\| `(ktray:\w+)` \| (\w+) \|(.*?)\|", text, re.MULTILINE)
    }


def queries():
    """By their panel's title, with Grafana's variables filled in."""

    def filled(query):
        return re.sub(r"\$job|\$model", ".*", query.replace("$__rate_interval", "1m"))

    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    return {panel["title"]: [filled(target["expr"]) for target in panel["targets"]] for panel in panels}


def names_in(text):
    return {re.sub(r"_(bucket|sum|count)$", "", name) for name in re.findall(r"ktray:\w+", text)}
