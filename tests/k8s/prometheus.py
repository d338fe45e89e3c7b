"""A real Prometheus on loopback, configured by the examples in docs/observability.md."""

import contextlib
import json
import re
import urllib.error
import urllib.parse
import urllib.request

import yaml

from tests.k8s.metrics import PAGE
from tests.k8s.programs import RefusedError, free_ports, running, wait_until


class Prometheus:
    def __init__(self, port, process):
        self._url, self._process = f"http://127.0.0.1:{port}", process

    def values(self, query):
        return [float(series["value"][1]) for series in self._ask("query", query=query)["result"]]

    def alerts(self):
        return [rule["name"] for group in self._ask("rules")["groups"] for rule in group["rules"]]

    def wait_for(self, query):
        wait_until(lambda: self.values(query), self._process)

    def _ask(self, route, **parameters):
        try:
            with urllib.request.urlopen(f"{self._url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}") as answer:
                return json.load(answer)["data"]
        except urllib.error.HTTPError as error:
            raise RefusedError(error.read().decode()) from None


@contextlib.contextmanager
def started_prometheus(folder, targets=(), key=""):
    scraping, alerts = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    config = yaml.safe_load(scraping) | {"rule_files": ["alerts.yaml"]}
    (job,) = config["scrape_configs"]
    job["scrape_interval"] = "1s"
    job["authorization"]["credentials_file"] = "key"
    job["static_configs"][0]["targets"] = [*targets]
    for name, text in {"prometheus.yaml": yaml.safe_dump(config), "alerts.yaml": alerts, "key": key}.items():
        (folder / name).write_text(text)

    (port,) = free_ports(1)
    options = {
        "config.file": folder / "prometheus.yaml",
        "storage.tsdb.path": folder / "data",
        "web.listen-address": f"127.0.0.1:{port}",
    }
    with running("prometheus", options, folder) as process:
        prometheus = Prometheus(port, process)
        prometheus.wait_for("vector(1)")
        yield prometheus
