import re
from itertools import chain

import pytest

from tests.k8s.metrics import DASHBOARD, PAGE, documented, names_in, queries
from tests.k8s.programs import RefusedError
from tests.k8s.prometheus import started_prometheus

QUERIES = [*chain.from_iterable(queries().values())]


def test_the_dashboard_and_the_docs_name_the_same_metrics():
    assert names_in(" ".join(QUERIES)) == names_in(PAGE) == set(documented())


def test_queries_use_only_the_labels_that_their_metrics_have():
    for query in QUERIES:
        used = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))) + re.findall(r"(\w+)[=!]~", query)
        for name in names_in(query):
            assert set(used) - {"job", "le"} <= documented()[name].labels, query


def test_legends_name_the_labels_that_their_queries_keep():
    for target in chain.from_iterable(panel.get("targets", []) for panel in DASHBOARD["panels"]):
        kept = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", target["expr"]))))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == kept - {"le"}, target


@pytest.mark.slow
def test_prometheus_takes_every_query_and_the_alerts_in_the_docs(tmp_path):
    with started_prometheus(tmp_path) as prometheus:
        assert [prometheus.values(query) for query in QUERIES] == [[]] * len(QUERIES)
        assert prometheus.alerts() == re.findall(r"alert: (\w+)", PAGE)
        with pytest.raises(RefusedError, match="parse error"):
            prometheus.values(QUERIES[0].replace(" by ", " bye "))
