"""What k8s/Dockerfile says."""

import re

from tests.k8s.programs import K8S

DOCKERFILE = K8S / "Dockerfile"


def instructions(name):
    """The words of each, from all stages."""
    lines = DOCKERFILE.read_text().replace("\\\n", " ")
    return [words.split() for words in re.findall(rf"^{name} (.*)", lines, re.MULTILINE)]


def ray_variables():
    return dict(word.split("=", 1) for words in instructions("ENV") for word in words if word.startswith("RAY_"))
