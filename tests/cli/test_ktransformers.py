"""What `ktray ktransformers --dry-run` makes of a command line."""

import shlex
import subprocess
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from ktray.cli.bench.shapes import qwen3_30b
from ktray.cli.ktransformers.flags import SPELLINGS
from ktray.cli.ktransformers.translate import translate
from ktray.cli.main import app
from ktray.cli.options import with_settings
from ktray.errors import KtrayError
from ktray.settings import Settings
from tests.support.server import KTRAY
from tests.support.sparse import q4_k_m, write_split

ABSENT = "/no/such/model.gguf"


def translated(text, model=ABSENT):
    return translate(["--gguf_path", str(model), *shlex.split(text)], dry_run=True)


def options(text, model=ABSENT):
    return translated(text, model).settings.model_dump(exclude_unset=True, exclude={"model"})


def notes(text, model=ABSENT):
    """Those that `text` adds."""
    return [note for note in translated(text, model).notes if note not in translated("", model).notes]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("qwen") / "qwen", replace(qwen3_30b(2), vocab_size=512), q4_k_m, 1)


def test_flags_become_their_options():
    assert options(
        "--cpu_infer 35 --cache_lens 32768 --length 8192 --max_new_tokens 1024 --chunk_size 256 --max_batch_size 4 "
        "--temperature 0.6 --top_p 0.95 --top_k 20 --model_name R1:671B --force_think --no-use_cuda_graph"
    ) == {
        "expert_threads": 35,
        "kv_tokens": 32768,
        "context_length": 8192,
        "max_tokens": 1024,
        "chunk_size": 256,
        "max_batch_size": 4,
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "model_name": "R1:671B",
        "force_think": True,
        "cuda_graphs": False,
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--force_think", True),
        ("--force_think True", True),
        ("--force_think=true", True),
        ("--force_think False", False),
        ("--no-force_think", False),
        ("--force_think --port 80", True),
        ("--force_think --no-force_think", False),
        ("--force_think False --force-think", True),
    ],
)
def test_booleans_come_bare_or_with_a_value(text, expected):
    assert options(text) == {"force_think": expected}


@pytest.mark.parametrize(
    "text",
    [
        "--cache_lens=4096",
        "--cache_lens 1 --cache_lens 4096",
        "--cache-lens 4096",
        "--cache_len 4096",
        "--cache_lens 4k",
        "--cache_lens 64 --kv-tokens 4096",
        "--cache_lens 32 --kv-tokens 64 --cache_lens 4096",
        "' --cache_lens' '4096\r' ' '",
    ],
)
def test_a_flag_has_many_spellings_and_the_last_wins(text):
    assert options(text) == {"kv_tokens": 4096}


@pytest.mark.parametrize(
    "launcher",
    [
        "python ktransformers/server/main.py",
        "/opt/env/bin/python3.11 -u ./main.py",
        "python3 -m ktransformers.server.main",
        "ktransformers",
    ],
)
def test_the_old_launcher_may_be_pasted_too(launcher):
    result = CliRunner().invoke(app, ["ktransformers", *launcher.split(), "--gguf_path", ABSENT, "--dry-run"])
    assert result.stdout == f"ktray serve {ABSENT} --host 127.0.0.1 --port 10002\n"


def test_the_printed_command_gives_serve_the_same_settings():
    name = "it's $HOME; a `name`"
    translation = translated(
        f"--model_name {shlex.quote(name)} --host 0.0.0.0 --port 81 --log_level DEBUG --use_cuda_graph False "
        "--force_think --temperature 0 --optimize_config_path DeepSeek-V3-Chat-multi-gpu-marlin.yaml",
        model="/no/such folder/*.gguf",
    )
    echoed = subprocess.run(["sh", "-c", f"printf '%s\\n' {translation.command()}"], capture_output=True, text=True)
    program, command, *words = echoed.stdout.splitlines()
    received = []

    def record(settings: Settings, host: str = "", port: int = 0, verbose: bool = False):
        received.append((settings, host, port, verbose))

    recorder = typer.Typer()
    recorder.command()(with_settings(record))
    CliRunner().invoke(recorder, words, catch_exceptions=False)
    ((settings, *rest),) = received
    assert (program, command, *rest) == ("ktray", "serve", "0.0.0.0", 81, True)
    assert settings.model_dump() == translation.settings.model_dump()
    assert (settings.model, settings.model_name) == ("/no/such folder/*.gguf", name)


def test_only_the_command_is_on_stdout(qwen):
    arguments = ["ktransformers", "--dry-run", "--gguf_path", qwen, "--web", "True"]
    result = subprocess.run([*KTRAY, *arguments], capture_output=True, text=True, check=True)
    assert result.stdout == f"ktray serve {qwen} --host 127.0.0.1 --port 10002\n"
    assert "--web is ignored" in result.stderr
    assert "add --host 0.0.0.0" in result.stderr


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("--web", "always has its page"),
        ("--kvc2_config_dir /kvc2", "add --cache-dir"),
        ("--page_size 256", "16 tokens"),
        ("--backend_type balance_serve", "one back end"),
        ("--type ktransformers", "one back end"),
        ("--architectures DeepseekV3ForCausalLM", "name their architecture"),
        ("--device cuda:0", "chooses the GPUs"),
        ("--typical 0.9 --no_flash_attn True", "--typical, --no_flash_attn"),
    ],
)
def test_what_is_not_carried_over_gets_one_note(text, reason):
    (note,) = notes(text)
    assert reason in note
    assert options(text) == {}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--cache_8bit True", {"kv_dtype": "fp8"}),
        ("--cache_8bit --kv-dtype float16", {"kv_dtype": "float16"}),
        ("--cache_8bit False", {}),
        ("--cpu_memory_size_GB 500", {"cache_ram": "500GiB"}),
        ("--cpu_memory_size_GB 0 --cache-dir kept", {"cache_ram": "0", "cache_dir": "kept"}),
    ],
)
def test_the_flags_for_the_kv_cache_carry_over(text, expected):
    assert (options(text), notes(text)) == (expected, [])


def test_a_cache_size_that_is_no_number_is_refused():
    with pytest.raises(KtrayError, match="--cpu_memory_size_GB cannot be 'lots'"):
        options("--cpu_memory_size_GB lots")


def test_a_missing_feature_that_is_turned_off_needs_no_note():
    assert notes("--web False --cache_8bit=false") == []


def test_no_flag_is_dropped_in_silence():
    values = {"optimize_config_path": "Mixtral.yaml", "log_level": "debug"}
    values |= {"force_think": "True", "use_cuda_graph": "False", "top_p": "1", "cache_8bit": "True"}
    for spelling, name in SPELLINGS.items():
        assert translated(f"--{spelling} {values.get(name, 2)}") != translated(""), spelling


@pytest.mark.parametrize(
    "text",
    [
        "--api_key hunter2",
        "--api_key=hunter2",
        "--api hunter2",
        "'--api_key hunter2'",
        "--api_key hunter2 --api_key ''",
    ],
)
def test_a_key_carries_over_and_is_never_shown(text):
    translation = translated(text)
    assert translation.api_key == "hunter2"
    assert translation.command().endswith('--api-key "$KTRAY_API_KEY"')
    assert "hunter2" not in translation.command() + repr(translation)


def test_tls_carries_over():
    command = translated("--ssl_keyfile /k.pem --ssl_certfile /c.pem").command()
    assert "--ssl-certfile /c.pem --ssl-keyfile /k.pem" in command


@pytest.mark.parametrize(
    "text", ["--api-key my hunter2", "--apikey=hunter2", "--API_KEY hunter2", "-api_key=hunter2", "api_key hunter2"]
)
def test_a_misspelt_key_flag_does_not_show_the_key(text):
    with pytest.raises(KtrayError) as refusal:
        translated(text)
    assert "hunter2" not in str(refusal.value)


def test_an_empty_key_is_no_key():
    assert translated("--api_key ''") == translated("")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("--cpu_infr 8", "no flag --cpu_infr; did you mean --cpu_infer"),
        ("--top 1", "did you mean --top_a or --top_k or --top_p"),
        ("--zzz", "no flag --zzz; see"),
        ("--cpu_infer", "--cpu_infer needs a value"),
        ("--cpu_infer many", "--cpu_infer: .* cannot be 'many'"),
        ("--cache_lens -1", "--cache_lens: .* cannot be '-1'"),
        ("--port 70000", "--port cannot be '70000'"),
        ("--force_think maybe", "--force_think takes True, False or no value"),
        ("--model_name two words", "after --model_name .* needs quotes"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(KtrayError, match=message):
        translated(text)


def test_the_weights_are_required():
    with pytest.raises(KtrayError, match="--gguf_path is required"):
        translate(["--model_path", "deepseek-ai/DeepSeek-R1"], dry_run=True)
    with pytest.raises(KtrayError, match=f"{ABSENT} does not exist"):
        translate(["--gguf_path", ABSENT], dry_run=False)


def test_a_wrapper_is_sent_to_the_front():
    with pytest.raises(KtrayError, match=r"'numactl' .* go before `ktray`"):
        translate(["numactl", "-N", "1", "python", "main.py", "--gguf_path", ABSENT], dry_run=True)


def test_model_path_is_used_only_for_a_missing_tokenizer(qwen, tmp_path):
    assert options("--model_path /no/such/folder", qwen) == {}
    bare = write_split(tmp_path / "bare", replace(qwen3_30b(2), vocab_size=512), q4_k_m, 1, tokenizer=False)
    assert options("--model_dir Qwen/Qwen3-30B-A3B", bare) == {"tokenizer": "Qwen/Qwen3-30B-A3B"}


def test_a_length_that_was_ignored_does_not_stop_the_server(qwen):
    assert options("--length 65536 --cache_lens 8192", qwen)["context_length"] == 8192
    assert notes("--length 65536", qwen) == ["--length 65536 is more than the model's limit; using 40960"]
    assert options("--length 65536 --rope-scaling yarn:4", qwen)["context_length"] == 65536


def test_a_small_chunk_gets_advice_for_this_model(qwen):
    assert "for only 8 tokens; 2048 would prefill" in notes("--chunk_size 256")[0]
    assert "for only 16 tokens; 1024 would prefill" in notes("--chunk_size 256", qwen)[0]
    assert notes("--chunk_size 1024", qwen) == []


def test_the_options_of_serve_may_be_added():
    assert options("--experts-from-disk --device cpu") == {"experts_from_disk": True, "device": "cpu"}
    assert translated("--verbose").verbose
    assert options("--stages 3 --optimize_config_path DeepSeek-V3-Chat-multi-gpu-marlin.yaml") == {
        "stages": 3,
        "gpu_expert_layers": "3-4,30",
    }
