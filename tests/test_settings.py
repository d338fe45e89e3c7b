"""Options, from their one declaration to the command line, the YAML and the docs."""

from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema
from typer.main import get_command

from ktray.cli.main import app
from ktray.errors import KtrayError
from ktray.settings import Settings, parse_cpu_list, parse_models, parse_settings

ROOT = Path(__file__).parents[1]


def options_table():
    rows = ["| option | default | meaning |", "|---|---|---|"]
    for option in get_command(app).commands["serve"].params[1:]:
        names = ", ".join(f"`{name}`" for name in option.opts + option.secondary_opts)
        default = {"None": "", "True": "on", "False": "off"}.get(str(option.default), option.default)
        rows.append(f"| {names} | {default} | {option.help} |")
    return "\n".join(rows) + "\n"


def test_the_docs_list_every_option_as_the_command_declares_it():
    assert options_table() in (ROOT / "docs/options.md").read_text(), f"paste this table:\n{options_table()}"


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_an_example_config_is_valid_and_stays_on_loopback(path):
    config = ServeDeploySchema.model_validate(yaml.safe_load(path.read_text()))
    assert config.http_options.host == "127.0.0.1"
    assert all(parse_models(application.args) for application in config.applications)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": None}, "the option model is required"),
        ({"chunk_sise": 1}, r"no option 'chunk_sise' \(did you mean chunk_size\?\)"),
        ({"kv_tokens": "many"}, "kv_tokens cannot be 'many'"),
        ({"device": "tpu"}, "'auto', 'cpu' or 'cuda'"),
        ({"numa_nodes": "0-3;"}, "every node needs at least one CPU"),
        ({"numa_nodes": "0..3"}, "'0..3' is not a CPU"),
        ({"layer_split": "30;31"}, "positive numbers with commas"),
        ({"layer_split": "30,31", "stages": 3}, "one number for each of the 3 stages"),
        ({"gpu_expert_layers": "4-3"}, "'4-3' is not a layer"),
        ({"kv_tokens": True}, "a number of tokens"),
        ({"kv_tokens": 16, "kv-tokens": 32}, "given twice"),
        ({"stages": 0, "chunk_size": 0}, "stages cannot be 0.*; chunk_size cannot be 0"),
    ],
)
def test_a_bad_option_is_refused_by_name(values, message):
    with pytest.raises(KtrayError, match=message):
        parse_settings({"model": "m"} | values)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("org/name", "org/name"),
        ("models/r1.gguf", "r1"),
        ("/models/r1/", "r1"),
        ("./org/name", "name"),
        ("org/name:Q4_K_M", "org/name:Q4_K_M"),
        ("/models/r1-Q2_K-00002-of-00006.gguf", "r1-Q2_K"),
        ("https://huggingface.co/org/repo/tree/main", "https://huggingface.co/org/repo/tree/main"),
    ],
)
def test_the_served_name_follows_the_model(model, name):
    assert Settings(model=model).served_name == name


def test_options_are_read_as_people_write_them_in_yaml():
    text = """
        model: m
        context-length: 32k
        kv_tokens: 128K
        chunk_size:
        device: CPU
        layer_split: [30, 31]
        gpu_expert_layers: 3
        rope_scaling: {rope_type: yarn, factor: 4}
    """
    assert parse_settings(yaml.safe_load(text)) == Settings(
        model="m",
        context_length=32768,
        kv_tokens=131072,
        device="cpu",
        layer_split="30,31",
        gpu_expert_layers="3",
        rope_scaling='{"rope_type": "yarn", "factor": 4}',
    )


def test_cpu_lists_read_as_linux_writes_them():
    assert parse_cpu_list("0-2,8, 2\n") == (0, 1, 2, 8)
