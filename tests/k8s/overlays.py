"""What kustomize makes of k8s/overlays."""

import yaml

from tests.k8s.programs import K8S, run

OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())


class Overlay:
    def __init__(self, name, parent=K8S / "overlays"):
        self.objects = list(yaml.safe_load_all(run("kustomize", "build", parent / name)))

    def __getitem__(self, kind):
        (found,) = [each for each in self.objects if each["kind"] == kind]
        return found

    @property
    def serve_config(self):
        return yaml.safe_load(self["RayService"]["spec"]["serveConfigV2"])

    @property
    def groups(self):
        """By the name that KubeRay gives them, the head first."""
        cluster = self["RayService"]["spec"]["rayClusterConfig"]
        workers = {group["groupName"]: group for group in cluster.get("workerGroupSpecs", [])}
        return {"headgroup": cluster["headGroupSpec"]} | workers

    def groups_selected_by(self, selector):
        """Pods have their template's labels, their group's, and some from KubeRay."""

        def labels(name, group):
            added = {"ray.io/group": name, "ray.io/node-type": "head" if name == "headgroup" else "worker"}
            return group["template"]["metadata"]["labels"] | group.get("labels", {}) | added

        return [name for name, group in self.groups.items() if selector.items() <= labels(name, group).items()]


def container_of(group):
    (container,) = group["template"]["spec"]["containers"]
    return container
