"""Kubernetes' own verdict on the overlays, with KubeRay's schema."""

import lzma

import pytest

from tests.chat.files import shared_file
from tests.k8s.api_server import started_api_server
from tests.k8s.overlays import OVERLAYS, Overlay, container_of
from tests.k8s.programs import RefusedError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    definition = lzma.decompress(shared_file("rayservice-crd-1.7.0.yaml.xz").read_bytes()).decode()
    with started_api_server(tmp_path_factory.mktemp("kubernetes"), definition) as server:
        for name in OVERLAYS:
            server.kubectl("create", "namespace", name)
            server.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        yield server


def pod_of(name, group):
    template = group["template"]
    return {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": name}}


@pytest.mark.parametrize("name", OVERLAYS)
def test_an_overlay_is_accepted_under_strict_validation(server, name):
    overlay = Overlay(name)
    stored = {each["kind"]: each for each in server.apply(overlay.objects, f"--namespace={name}")}
    assert set(stored) == {"NetworkPolicy", "PersistentVolumeClaim", "RayService", "Service"}
    assert stored["RayService"]["spec"]["serveConfigV2"] == overlay["RayService"]["spec"]["serveConfigV2"]


@pytest.mark.parametrize("name", OVERLAYS)
def test_its_pods_are_guaranteed_and_meet_the_restricted_standard(server, name):
    """KubeRay's schema knows a pod's fields, but not the rules between them."""
    pods = [pod_of(*each) for each in Overlay(name).groups.items()]
    stored = server.apply(pods, f"--namespace={name}")
    assert [pod["status"]["qosClass"] for pod in stored] == ["Guaranteed"] * len(pods)


def test_a_misspelt_field_is_refused(server):
    overlay = Overlay("multi-node")
    container = container_of(overlay.groups["experts"])
    container["readynessProbe"] = container.pop("readinessProbe")
    with pytest.raises(RefusedError, match="readynessProbe"):
        server.apply([overlay["RayService"]], "--dry-run=server")


def test_a_misspelt_value_is_refused(server):
    service = Overlay("cpu-demo")["RayService"]
    service["spec"]["rayClusterConfig"]["authOptions"]["mode"] = "tokens"
    with pytest.raises(RefusedError, match='Unsupported value: "tokens"'):
        server.apply([service], "--dry-run=server")


def test_a_pod_with_fewer_restrictions_is_refused(server):
    head = Overlay("cpu-demo").groups["headgroup"]
    del container_of(head)["securityContext"]["capabilities"]
    with pytest.raises(RefusedError, match="violates PodSecurity"):
        server.apply([pod_of("lax", head)], "--namespace=cpu-demo", "--dry-run=server")
