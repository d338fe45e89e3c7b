"""Four command lines that failed under KTransformers: planned at full size, and served on thin models."""

import json
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support import deny_mbind
from tests.support.devices import CPU_AND_GPU
from tests.support.server import KTRAY, Server, get_json
from tests.support.sparse import write_sparse
from tests.support.thin import write_thin

HARDWARE = Path(__file__).parents[2] / "configs" / "hardware"


@dataclass(frozen=True)
class Command:
    """Paths are relative to the test's folder."""

    text: str
    download: str
    folder: str
    hardware: str
    layer_split: tuple[int, ...]
    kv_tokens: int

    def prepare(self, root, write):
        """Returns the folder to run in. Nothing is written at --model_path."""
        write(root / self.folder, self.download)
        (work := root / "work").mkdir()
        (work / "my-three-gpus.yaml").write_text(THREE_GPUS)
        return work


COMMANDS = {
    "A": Command(
        "--model_path ../models/DeepSeek-R1 --gguf_path ../models/DeepSeek-R1-UD-IQ1_S "
        "--architectures DeepseekV3ForCausalLM --cpu_infer 35 "
        "--optimize_config_path ktransformers/optimize/optimize_rules/DeepSeek-V3-Chat-serve.yaml --port 10002 "
        "--chunk_size 256 --max_new_tokens 1024 --max_batch_size 4 --cache_lens 32768 --backend_type balance_serve",
        download="R1-UD-IQ1_S",
        folder="models/DeepSeek-R1-UD-IQ1_S",
        hardware="rtx3090-256gb",
        layer_split=(61,),
        kv_tokens=32768,
    ),
    "B": Command(
        "--architectures Qwen3MoeForCausalLM --model_path ../models/Qwen3-235B-A22B "
        "--gguf_path ../models/Qwen3-235B-A22B-GGUF "
        "--optimize_config_path ktransformers/optimize/optimize_rules/Qwen3Moe-serve.yaml --port 10002 --cpu_infer 54 "
        "--chunk_size 256 --max_new_tokens 4096 --max_batch_size 4 --cache_lens 32768 --backend_type balance_serve "
        "--web True",
        download="Qwen3-235B-A22B-Q4_K_M",
        folder="models/Qwen3-235B-A22B-GGUF",
        hardware="4x-rtx4090-512gb",
        layer_split=(94,),
        kv_tokens=32768,
    ),
    "C": Command(
        "--model_path deepseek-ai/DeepSeek-R1 --gguf_path ../DeepSeek-R1-UD-Q2_K_XL --model_name DeepSeek-R1-Q2:671B "
        "--max_new_tokens 16384 --cpu_infer 32 --temperature 0.6 --optimize_config_path my-three-gpus.yaml "
        "--force_think --port 10001",
        download="R1-UD-Q2_K_XL",
        folder="DeepSeek-R1-UD-Q2_K_XL",
        hardware="3x-rtx3090-384gb",
        layer_split=(20, 20, 21),
        kv_tokens=32768,
    ),
    "D": Command(
        "--gguf_path ../models/R1/UD-Q2_K_XL/R1-UD-Q2_K_XL-00001-of-00006.gguf --model_path ../models/R1/ "
        "--model_name org/R1-Q2-GGUF --cpu_infer 64 --optimize_config_path ../models/R1/DeepSeek-V3-Chat-serve.yaml "
        "--backend_type balance_serve --cache_8bit True --cache_lens 131072 --length 131072 --max_new_tokens 131072 "
        "--chunk_size 256 --max_batch_size 1 --temperature 0.6 --top_p 0.95 --host 0.0.0.0 --port 8080 "
        "--fast_safetensors True --log_level DEBUG --use_cuda_graph",
        download="R1-UD-Q2_K_XL",
        folder="models/R1/UD-Q2_K_XL",
        hardware="rtx3090-256gb",
        layer_split=(61,),
        kv_tokens=131072,
    ),
}

THREE_GPUS = r"""
- match: {name: '\.mlp\.experts$'}
  replace:
    class: ktransformers.operators.experts.KTransformersExperts
    kwargs: {generate_device: cpu, generate_op: KExpertsCPU, prefill_device: cuda}
  recursive: False
- match: {name: '^model\.layers\.1?[0-9]\.'}
  replace: {class: default, kwargs: {generate_device: "cuda:0"}}
- match: {name: '^model\.layers\.[23][0-9]\.'}
  replace: {class: default, kwargs: {generate_device: "cuda:1"}}
- match: {name: '^model\.layers\.[4-6][0-9]\.|^model\.norm|^lm_head'}
  replace: {class: default, kwargs: {generate_device: "cuda:2"}}
- match: {name: '^model$'}
  replace:
    class: ktransformers.operators.models.KDeepseekV2Model
    kwargs:
      transfer_map: {20: "cuda:1", 40: "cuda:2"}
"""


class OldServer(Server):
    def arguments(self, model, port, options):
        """The model is among the options. The last --host wins, so nothing listens beyond loopback."""
        return ["ktransformers", *options, "--host", "127.0.0.1", "--port", port]


def run(*arguments, cwd):
    result = subprocess.run([*KTRAY, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "name", ["A", *(pytest.param(name, marks=pytest.mark.slow) for name in COMMANDS if name != "A")]
)
def test_the_command_is_planned_at_full_size(name, tmp_path):
    command = COMMANDS[name]
    work = command.prepare(tmp_path, write_sparse)
    _, _, *arguments = shlex.split(run("ktransformers", *command.text.split(), "--dry-run", cwd=work))

    start = time.monotonic()
    plan = json.loads(run("plan", *arguments, "--hardware", HARDWARE / f"{command.hardware}.yaml", "--json", cwd=work))
    print(f"{name} was planned in {time.monotonic() - start:.2f} s: {plan['summary']}")
    assert plan["fits"]
    assert tuple(len(gpu["layers"]) for gpu in plan["gpus"]) == command.layer_split
    assert plan["kv_tokens"] == plan["context_length"] == command.kv_tokens
    assert not plan["gpu_expert_layers"]


@pytest.mark.slow
@pytest.mark.parametrize("device", CPU_AND_GPU)
@pytest.mark.parametrize("name", COMMANDS)
def test_the_command_starts_and_answers(name, device, tmp_path):
    command = COMMANDS[name]
    work = command.prepare(tmp_path, write_thin)
    env = {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    launcher = (sys.executable, deny_mbind.__file__, *KTRAY) if name == "B" else KTRAY
    with OldServer(None, *command.text.split(), command=launcher, env=env, cwd=work) as server:
        server.wait_until_ready()

        def chat(text):
            messages = [{"role": "user", "content": text}]
            return server.client.chat.completions.create(
                model="any", messages=messages, max_tokens=8, extra_body={"ignore_eos": True}
            )

        # More requests than a batch holds, and one that is longer than a chunk.
        with ThreadPoolExecutor(5) as threads:
            answers = list(threads.map(chat, ["Hello", "Bonjour", "Hallo", "你好", "tell me more " * 45]))
        assert [answer.usage.completion_tokens for answer in answers] == [8] * 5
        assert answers[-1].usage.prompt_tokens > 512
        messages = [answer.choices[0].message for answer in answers]
        thinks = "--force_think" in command.text
        assert len({message.reasoning_content if thinks else message.content for message in messages}) == 5
        if thinks:
            assert not any(message.content for message in messages)

        assert len(server.processes("Stage")) == len(command.layer_split)
        assert (server.stats()["device"] == "cpu") == (device == "cpu")
        assert get_json(f"{server.url}/v1/models")[1]["data"][0]["max_model_len"] == command.kv_tokens
