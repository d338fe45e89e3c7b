import json
import re

import pytest
import typer.main

from ktray.cli.main import app
from ktray.cluster.environment import LOOPBACK, NO_REPORTS, embedded_environment
from ktray.settings import parse_settings
from tests.k8s.image import DOCKERFILE, instructions, ray_variables
from tests.k8s.programs import K8S, ROOT, RefusedError, run


def test_the_image_sets_up_ray_as_ktray_serve_does_but_for_loopback(tmp_path):
    image, embedded = ray_variables(), embedded_environment(tmp_path)
    assert image.pop("RAY_AUTH_MODE") == "token"
    assert NO_REPORTS.items() <= image.items() <= embedded.items()
    assert not LOOPBACK.keys() & image.keys()


def test_the_build_context_holds_just_what_the_image_copies():
    copied = {source for words in instructions("COPY") for source in words[:-1]}
    assert set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)) == copied
    assert all((ROOT / source).exists() for source in copied)


def test_the_image_has_the_torch_that_make_installs():
    (version,) = re.findall(r"^TORCH \?= torch==(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert [f"TORCH={version}"] in instructions("ARG")


@pytest.mark.slow
def test_hadolint_finds_nothing():
    assert json.loads(run("hadolint", "--format=json", "--failure-threshold=style", DOCKERFILE)) == []


def composed(service, **variables):
    command = ["--file", K8S / "compose.yaml", "--profile", service, "config", "--format=json"]
    return json.loads(run("docker-compose", *command, env=variables))["services"][service]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_compose_builds_a_target_and_gives_it_a_command_that_ktray_takes(name, tmp_path):
    service = composed(name, KTRAY_API_KEY="key", MODELS=str(tmp_path), MODEL="/models/R1", ARGS="--kv-dtype fp8")
    assert service["build"] == {"context": str(ROOT), "dockerfile": "k8s/Dockerfile", "target": name}
    assert name in [words[-1] for words in instructions("FROM")]
    assert (str(tmp_path), "/models") in [(volume["source"], volume["target"]) for volume in service["volumes"]]

    verb, *arguments = service["command"]
    options = typer.main.get_command(app).commands[verb].make_context(verb, arguments).params
    assert (options["model"], options["kv_dtype"], options["host"]) == ("/models/R1", "fp8", "0.0.0.0")
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", options["port"])]
    minutes, seconds = re.fullmatch(r"(\d+)m(\d+)s", service["stop_grace_period"]).groups()
    assert int(minutes) * 60 + int(seconds) > parse_settings({"model": options["model"]}).drain_timeout


@pytest.mark.slow
def test_compose_starts_nothing_without_a_key():
    with pytest.raises(RefusedError, match="KTRAY_API_KEY"):
        composed("cpu")
