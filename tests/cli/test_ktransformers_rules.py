"""Rule files, and the placements that they become."""

import sys
from dataclasses import replace

import pytest
import yaml

from ktray.cli.bench.shapes import deepseek_v3, qwen3_30b
from ktray.cli.ktransformers.outline import read_outline
from ktray.cli.ktransformers.placement import apply_rules
from ktray.cli.ktransformers.rules import read_rules
from ktray.cli.ktransformers.translate import translate
from ktray.errors import KtrayError
from tests.chat.files import shared_file
from tests.support.sparse import write_split

STOCK = {
    "DeepSeek-V3-Chat-serve": {"stages": 1},
    "Qwen3Moe-serve": {"stages": 1},
    "DeepSeek-V3-Chat-multi-gpu": {"layer_split": "30,31"},
    "DeepSeek-V3-Chat-multi-gpu-4": {"layer_split": "15,15,15,16"},
    "DeepSeek-V3-Chat-multi-gpu-marlin": {"layer_split": "30,31", "gpu_expert_layers": "3-4,30"},
}
TWO_GPUS = r"""# zwei Karten, 两张显卡
- match:
    name: "^model\\.layers\\.([2-6][0-9])\\.self_attn$"
  replace:
    class: ktransformers.operators.attention.KDeepseekV2Attention
    kwargs:
      generate_device: "cuda:1"
- match:
    name: "experts$"
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
    kwargs:
      generate_device: "cpu"
  recursive: False
- match:
    name: "^model$"
  replace:
    class: ktransformers.operators.models.KDeepseekV2Model
    kwargs:
      transfer_map:
        20: "cuda:1"
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, shapes = tmp_path_factory.mktemp("models"), {"DeepSeek": deepseek_v3(61), "Qwen3Moe": qwen3_30b(94)}
    return {
        name: write_split(folder / name, replace(shape, vocab_size=512), lambda _: "Q8_0", 1)
        for name, shape in shapes.items()
    }


def imported(rule_file, model):
    """The options, and the notes about the file as one text."""
    result = translate(["--gguf_path", str(model), "--optimize_config_path", str(rule_file)], dry_run=True)
    notes = "\n".join(note for note in result.notes if ".yaml: " in note)
    return result.settings.model_dump(exclude_unset=True, exclude={"model"}), notes


@pytest.fixture
def load(models, tmp_path):
    def load(content):
        path = tmp_path / "rules.yaml"
        content = yaml.safe_dump(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return imported(path, models["DeepSeek"])

    return load


def rule(name, device=None, replacement="default", match_class=None, **kwargs):
    match = {"name": name} | ({"class": match_class} if match_class else {})
    kwargs |= {"generate_device": device} if device else {}
    return {"match": match, "replace": {"class": replacement, "kwargs": kwargs}}


CPU_EXPERTS = rule("experts$", "cpu")


@pytest.mark.parametrize("name", STOCK)
def test_stock_files_give_their_placements(name, models):
    options, notes = imported(shared_file(f"ktransformers-rules/{name}.yaml"), models[name.split("-")[0]])
    assert options == STOCK[name]
    assert "Marlin's requantising is not carried over" in notes
    assert not any(doubt in notes for doubt in ("transfer_map", "CUDA_VISIBLE_DEVICES", "one run", "own layer's"))


def test_the_marlin_file_has_experts_on_both_gpus(models):
    rules = read_rules(shared_file("ktransformers-rules/DeepSeek-V3-Chat-multi-gpu-marlin.yaml"))
    assert apply_rules(rules, read_outline(models["DeepSeek"])).experts == {3: "cuda:0", 4: "cuda:0", 30: "cuda:1"}


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_name_is_enough(name, models):
    options, notes = imported(f"ktransformers/optimize/optimize_rules/{name}.yaml", models[name.split("-")[0]])
    assert options == STOCK[name]
    assert "taken for the stock file" in notes


def test_an_edited_stock_file_is_read(models, tmp_path):
    (path := tmp_path / "DeepSeek-V3-Chat-multi-gpu.yaml").write_bytes(TWO_GPUS.encode())
    assert imported(path, models["DeepSeek"]) == ({"layer_split": "20,41"}, "")


def test_a_missing_file_is_refused(models, tmp_path):
    with pytest.raises(KtrayError, match=r"mine\.yaml does not exist"):
        imported("mine.yaml", models["DeepSeek"])
    with pytest.raises(KtrayError, match=r"did you mean the stock Qwen3Moe-serve\.yaml"):
        imported("Qwen3MoE-serve.yaml", models["Qwen3Moe"])
    with pytest.raises(KtrayError, match="cannot read the rule file"):
        imported(tmp_path, models["DeepSeek"])


def test_the_first_rule_wins_and_names_are_searched(load):
    rules = [CPU_EXPERTS, rule(r"layers\.\d\.", "cuda"), rule("self_attn", "cuda:1", prefill_device="cuda:2")]
    assert load(rules)[0] == {"layer_split": "10,51"}


def test_children_do_not_inherit(load):
    assert load([CPU_EXPERTS, rule(r"layers\.[3-6]\d$", "cuda:1")])[0] == {"stages": 1}


def test_unmatched_experts_go_to_the_first_gpu(load):
    offloading = rule(r"\.\d\d\.mlp\.experts", replacement="ktransformers.operators.experts.KTransformersExperts")
    assert load([offloading])[0] == {"stages": 1, "gpu_expert_layers": "3-9"}


@pytest.mark.parametrize(
    ("match_class", "expected"),
    [
        ("torch.nn.Linear", {"stages": 1}),
        ("ktransformers.models.modeling_qwen3_moe.Qwen3MoeAttention", {"stages": 1}),
        ("anywhere.DeepseekV3Attention", {"layer_split": "10,51"}),
    ],
)
def test_a_rule_for_another_class_is_skipped(load, match_class, expected):
    assert load([CPU_EXPERTS, rule(r"\.\d\d\.", "cuda:1", match_class=match_class)])[0] == expected


def test_classes_are_never_imported(load, tmp_path, monkeypatch):
    (tmp_path / "my_operators.py").write_text("class Fast: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    _, notes = load([CPU_EXPERTS, rule("self_attn", "cuda", "my_operators.Fast", match_class="my_operators.Fast")])
    assert "my_operators.Fast is not carried over" in notes
    with pytest.raises(KtrayError, match=r"line 1: .*python/name"):
        load("- !!python/name:my_operators.Fast\n")
    assert "my_operators" not in sys.modules


@pytest.mark.parametrize(
    ("rules", "expected", "note"),
    [
        ([rule("experts$", "cpu", backend="AMXInt8")], {"stages": 1}, "back end AMXInt8 is not carried over"),
        ([rule("self_attn", "xpu")], {}, "placement on xpu is not carried over"),
        ([rule(r"\.6\d\.self_attn", "cpu")], {}, "placement on cpu is not carried over"),
        ([rule(r"\.\d\d\.self_attn", "cuda:2")], {"layer_split": "10,51"}, "CUDA_VISIBLE_DEVICES=0,2"),
        ([rule("self_attn", "cuda:1")], {"stages": 1}, "CUDA_VISIBLE_DEVICES=1"),
        ([rule(r"\.2\d\.self_attn", "cuda:1")], {"layer_split": "51,10"}, "as one run"),
        ([rule(r"\.5\.mlp\.experts", "cuda:1")], {"stages": 1, "gpu_expert_layers": "5"}, "own layer's GPU"),
        (
            [rule(r"\.\d\d\.self_attn", "cuda:1"), rule("^model$", transfer_map={12: "cuda:1"})],
            {"layer_split": "10,51"},
            "transfer_map has layer 10 on cuda:0, and its self_attn rule on cuda:1",
        ),
    ],
)
def test_what_differs_is_reported(load, rules, expected, note):
    options, notes = load([*rules, CPU_EXPERTS])
    assert options == expected
    assert note in notes


@pytest.mark.parametrize(
    "content",
    [
        TWO_GPUS.encode("utf-8-sig"),
        TWO_GPUS.encode("utf-16"),
        TWO_GPUS.replace("\n", "\r\n"),
        TWO_GPUS.replace("20:", '"20":'),
        TWO_GPUS.replace("cuda", "CUDA"),
    ],
    ids=["bom", "utf-16", "crlf", "quoted-layer", "capitals"],
)
def test_files_are_read_as_people_save_them(load, content):
    assert load(content) == ({"layer_split": "20,41"}, "")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('    name: "experts', '\tname: "experts', "line 9: YAML allows no tab here; use spaces"),
        ("model\\\\.layers", "model\\.layers", "line 3: .* write each backslash twice"),
        ("([2-6]", "(([2-6]", "rule at line 2: the name .* is not a regular expression: missing \\)"),
        ("- match", "- mach", "rule at line 2: a rule has no key `mach`; did you mean `match`"),
        ("kwargs", "kwarg", "`replace` has no key `kwarg`; did you mean `kwargs`"),
        ("generate_device", "generate_devcie", "did you mean `generate_device`"),
        ("transfer_map", "transfer-map", "rule at line 15: .* did you mean `transfer_map`"),
        ('    name: "experts', '  name: "experts', "rule at line 8: a rule has no key `name`; check its indentation"),
        ('"experts$"', "[0-9]", "`name` needs a value in quotes"),
        ('name: "experts', 'name:\xa0"experts', "line 9 has a no-break space"),
        ('"cpu"', '"gpu0"', "'gpu0' is not a device"),
        ("20: ", "- ", "`transfer_map` needs lines such as"),
        ('- match:\n    name: "experts', '  match:\n    name: "experts', "line 8: the key `match` .* line 2; begin"),
        ('  20: "cuda:1"', '  20: "cuda:1"\n        20: "cuda:2"', "line 22: the key `20` .* line 21; keep one"),
        (TWO_GPUS, "", "must hold a list of rules"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_line(load, old, new, message):
    with pytest.raises(KtrayError, match=message):
        load(TWO_GPUS.replace(old, new))


def test_another_encoding_is_named(load):
    with pytest.raises(KtrayError, match="save it as UTF-8"):
        load(TWO_GPUS.encode("gbk"))
