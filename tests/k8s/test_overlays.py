"""What no schema of Kubernetes' checks: the Serve configuration, and whether the parts agree."""

import os

import pytest
import ray
import yaml
from ray.serve.schema import ServeDeploySchema

from ktray.models.model import Model
from ktray.planner.hardware_file import read_hardware
from ktray.planner.planner import make_plan
from ktray.settings import parse_models
from tests.k8s.overlays import OVERLAYS, Overlay, container_of
from tests.k8s.programs import K8S
from tests.support.granite import granite_folder
from tests.support.sparse import write_sparse

pytestmark = pytest.mark.slow


@pytest.fixture(params=OVERLAYS)
def overlay(request):
    return Overlay(request.param)


def settings_of(overlay):
    (application,) = overlay.serve_config["applications"]
    (settings,) = parse_models(application["args"])
    return settings


def test_serve_reads_every_key_of_the_configuration(overlay):
    """Its schema passes over keys that it does not know."""
    read = ServeDeploySchema.model_validate(overlay.serve_config)
    assert read.model_dump(mode="json", exclude_unset=True) == overlay.serve_config
    assert not read.model_extra


@pytest.mark.parametrize(("name", "gpus"), [("cpu-demo", 0), ("gpu-node", 1), ("multi-node", 2)])
def test_the_model_fits_the_pods_if_each_gpu_has_24_gb(name, gpus, tmp_path):
    overlay = Overlay(name)
    settings = settings_of(overlay)
    path = write_sparse(tmp_path, settings.model.removeprefix("/models/DeepSeek-")) if gpus else granite_folder()
    groups = [group for group in overlay.groups.values() if group["rayStartParams"].get("num-cpus") != "0"]
    (tmp_path / "pods.yaml").write_text(yaml.safe_dump({"nodes": [*map(described, groups)]}))

    plan = make_plan(settings, Model(path), *read_hardware(tmp_path / "pods.yaml"))
    assert len({stage.gpu for stage in plan.stages if stage.gpu}) == gpus
    assert plan.object_store_bytes <= min(int(group["rayStartParams"]["object-store-memory"]) for group in groups)


def described(group):
    """As in a hardware file."""
    limits = container_of(group)["resources"]["limits"]
    return {
        "count": group.get("replicas", 1),
        "role": group.get("labels", {}).get("ktray.role", "any"),
        "cores": limits["cpu"],
        "memory": f"{limits['memory']}B",
        "gpus": [{"memory": "24 GiB"}] * limits.get("nvidia.com/gpu", 0),
    }


def test_the_paths_among_the_options_are_on_volumes(overlay):
    settings = settings_of(overlay)
    paths = [path for path in (settings.model, settings.cache_dir or "/cache/") if path.startswith("/")]
    for group in overlay.groups.values():
        mounts = tuple(f"{mount['mountPath']}/" for mount in container_of(group)["volumeMounts"])
        assert [path for path in paths if path.startswith(mounts)] == paths


def test_a_pod_outlasts_rays_drain_which_outlasts_ktrays(overlay):
    for group in overlay.groups.values():
        variables = {each["name"]: each.get("value") for each in container_of(group)["env"]}
        rays = float(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert settings_of(overlay).drain_timeout < rays < group["template"]["spec"]["terminationGracePeriodSeconds"]


def test_the_cluster_names_the_ray_that_is_installed(overlay):
    named = overlay["RayService"]["spec"]["rayClusterConfig"]["rayVersion"]
    assert named.split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_service_leads_to_the_only_proxy(overlay):
    service, config = overlay["Service"]["spec"], overlay.serve_config
    ports = {port["name"]: port["containerPort"] for port in container_of(overlay.groups["headgroup"])["ports"]}
    assert config["proxy_location"] == "HeadOnly"
    assert overlay.groups_selected_by(service["selector"]) == ["headgroup"]
    assert [ports[port["targetPort"]] for port in service["ports"]] == [config["http_options"]["port"]]


def test_the_network_policy_covers_every_pod_and_lets_them_reach_each_other(overlay):
    policy = overlay["NetworkPolicy"]["spec"]
    (sources,) = [rule["from"] for rule in policy["ingress"] if "ports" not in rule]
    (targets,) = [rule["to"] for rule in policy["egress"] if "ports" not in rule]
    for peer in [policy, *sources, *targets]:
        assert overlay.groups_selected_by(peer["podSelector"]["matchLabels"]) == [*overlay.groups]


def test_on_several_nodes_the_router_is_on_the_head_and_the_engine_beside_a_gpu():
    overlay = Overlay("multi-node")
    (application,) = overlay.serve_config["applications"]
    places = {
        deployment["name"]: overlay.groups_selected_by(deployment["ray_actor_options"]["label_selector"])
        for deployment in application["deployments"]
    }
    limits = {name: container_of(group)["resources"]["limits"] for name, group in overlay.groups.items()}
    assert places == {"Router": ["headgroup"], "Engine": [name for name in limits if "nvidia.com/gpu" in limits[name]]}
    assert settings_of(overlay).nodes == sum(group.get("replicas", 0) for group in overlay.groups.values())


def test_the_pod_monitor_scrapes_one_pod_with_the_key_that_the_router_has(tmp_path):
    parts = {"resources": "overlays/multi-node", "components": "components/pod-monitor"}
    kustomization = {key: [os.path.relpath(K8S / part, tmp_path)] for key, part in parts.items()}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(kustomization))
    overlay = Overlay(tmp_path.name, tmp_path.parent)
    monitor = overlay["PodMonitor"]["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    (key,) = [each for each in container_of(overlay.groups["headgroup"])["env"] if each["name"] == "KTRAY_API_KEY"]
    assert overlay.groups_selected_by(monitor["selector"]["matchLabels"]) == ["headgroup"]
    assert endpoint["authorization"]["credentials"] == key["valueFrom"]["secretKeyRef"]
