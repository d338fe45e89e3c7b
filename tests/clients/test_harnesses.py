"""lm-eval and schemathesis, as they are published."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, DynamicCache

from tests.api.test_fuzzing import fuzz
from tests.support.granite import GRANITE, TEXT, granite_folder, reference_model
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

PASSAGE = TEXT.split("\n\n")[3].replace("\n", " ")
QUESTIONS = [
    {"question": f"{PASSAGE}\nQuestion: {question}\nAnswer:", "choices": choices, "label": 0}
    for question, choices in [
        ("What mainly causes tides?", ["The Moon", "The wind", "Les étoiles ✨"]),
        ("How many bulges are there?", ["Two", "Seventeen or so"]),
        ("When is the range greatest?", ["At new moon and at full moon", "In the spring"]),
    ]
]
# A wrong position or a shifted token is off by whole nats.
NATS = 0.05


def evaluate(url, folder):
    """Each choice's log-likelihood, and whether it is the greedy one."""
    folder.mkdir()
    (folder / "questions.json").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "tides",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        **{"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"},
    }
    (folder / "tides.yaml").write_text(json.dumps(task))
    model = f"model=granite,base_url={url}/v1/completions,tokenizer_backend=remote"
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        "local-completions",
        "--model_args",
        model,
        "--batch_size",
        "4",
    ]
    command += ["--tasks", "tides", "--include_path", folder, "--log_samples", "--output_path", folder / "out"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    subprocess.run(command, check=True, cwd=folder, env=os.environ | offline)
    (samples,) = (folder / "out").rglob("samples_*.jsonl")
    answers = [answer for line in samples.read_text().splitlines() for answer in json.loads(line)["filtered_resps"]]
    return [float(likelihood) for likelihood, _ in answers], [str(greedy) == "True" for _, greedy in answers]


class Float16Cache(DynamicCache):
    """Keeps keys and values as ktray does. That alone moves `transformers` by 0.06 nats on the least likely choice."""

    def update(self, keys, values, *arguments, **options):
        return super().update(keys.half().float(), values.half().float(), *arguments, **options)


def expected():
    tokenizer, model = AutoTokenizer.from_pretrained(granite_folder()), reference_model(granite_folder())
    for question in QUESTIONS:
        known = len(tokenizer.encode(question["question"]))
        for choice in question["choices"]:
            tokens = torch.tensor(tokenizer.encode(f"{question['question']} {choice}"))
            with torch.no_grad():
                scores = model(tokens[None], past_key_values=Float16Cache()).logits[0, known - 1 : -1].log_softmax(-1)
            yield scores.gather(1, tokens[known:, None]).sum().item(), torch.equal(scores.argmax(-1), tokens[known:])


def test_lm_eval_gets_the_likelihoods_of_transformers_cold_and_warm(server, tmp_path, record_property):
    likelihoods, greedy = zip(*expected(), strict=True)
    cold = evaluate(server.url, tmp_path / "cold")
    plain = server.client.completions.create(model="m", prompt=QUESTIONS[0]["question"], max_tokens=1).usage
    assert plain.prompt_tokens_details.cached_tokens > 0.8 * plain.prompt_tokens
    assert evaluate(server.url, tmp_path / "warm") == cold
    record_property("largest error", error := np.abs(np.subtract(cold[0], likelihoods)).max())
    assert error < NATS
    assert cold[1] == [*greedy]


def test_no_request_gives_a_real_server_an_error_or_hangs_it(tmp_path):
    with Server(GRANITE, "--max-tokens", 2, "--context-length", 512) as server:
        fuzz(server.wait_until_ready().url, tmp_path, 30, "fuzzing")
        server.wait_until_idle()
        assert server.stats()["served"]["requests"] > 20
