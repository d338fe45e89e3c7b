"""The overlays' serveConfigV2 on a local Ray, with a node for each pod and the image's variables."""

import math
import re
import urllib.request

import openai
import pytest

from tests.k8s.image import ray_variables
from tests.k8s.metrics import documented, queries
from tests.k8s.overlays import Overlay
from tests.k8s.prometheus import started_prometheus
from tests.support.granite import GRANITE, granite_folder
from tests.support.ray_cluster import started_cluster
from tests.support.worded import worded_model

pytestmark = pytest.mark.slow

KEY = "from-the-secret"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]


def cluster_for(overlay):
    nodes = [
        {"num_cpus": int(group["rayStartParams"].get("num-cpus", 2)), "labels": group.get("labels", {})}
        for group in overlay.groups.values()
        for _ in range(group.get("replicas", 1))
    ]
    return started_cluster(nodes, ray_variables() | {"KTRAY_API_KEY": KEY, "HF_HUB_OFFLINE": "1"})


def ask(url, key=KEY):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
        return client.chat.completions.create(model=GRANITE, messages=QUESTION, temperature=0, max_tokens=12)


class TestCpuDemo:
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        granite_folder()
        overlay = Overlay("cpu-demo")
        with cluster_for(overlay) as cluster:
            yield cluster.deploy(overlay.serve_config)

    def test_it_answers_those_who_have_the_key(self, url):
        assert "Paris" in ask(url).choices[0].message.content
        with pytest.raises(openai.AuthenticationError):
            ask(url, "another")

    def test_it_has_the_metrics_that_the_docs_list(self, url):
        request = urllib.request.Request(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
        with urllib.request.urlopen(request) as answer:
            types = dict(re.findall(r"^# TYPE (\S+) (\w+)", answer.read().decode(), re.MULTILINE))
        assert types == {name: metric.type for name, metric in documented().items()}

    def test_prometheus_fills_the_dashboard_from_it(self, url, tmp_path):
        ask(url)
        with started_prometheus(tmp_path, [url.removeprefix("http://")], KEY) as prometheus:
            prometheus.wait_for("ktray:replicas_ready")
            ask(url)
            prometheus.wait_for("increase(ktray:request_success_total[1m]) > 0")
            panels = {title: [prometheus.values(query) for query in own] for title, own in queries().items()}

        def has_numbers(values):
            return values and all(map(math.isfinite, values))

        empty = {title for title, own in panels.items() if not all(map(has_numbers, own))}
        assert empty <= {"Actor restarts", "Recovery time"}  # nothing has failed
        assert panels["Ready replicas"] == [[1]]
        assert 0.5 < panels["Prefix hit rate"][0][0] <= 1
        assert panels["Expert bandwidth"][0][0] > 0


def test_several_nodes_get_the_parts_that_their_labels_name():
    overlay = Overlay("multi-node")
    config = overlay.serve_config
    small = {"model": str(worded_model().path), "device": "cpu", "context_length": 512, "cache_dir": None}
    config["applications"][0]["args"] |= small | {"chat_template": "{{ messages[0].content }}"}
    pods = [name for name, group in overlay.groups.items() for _ in range(group.get("replicas", 1))]
    with cluster_for(overlay) as cluster:
        assert ask(cluster.deploy(config)).usage.completion_tokens > 0

        def pods_with(title):
            return {pods[cluster.node_of(process)] for process in cluster.processes(title)}

        assert pods_with("ProxyActor") == pods_with("ServeReplica:ktray:Router") == {"headgroup"}
        assert pods_with("StageActor") == pods_with("ServeReplica:ktray:Engine") == {"gpu"}
        assert pods_with("ShardActor") == {"gpu", "experts"}
