"""Real Granite at Q4_K_M on a GPU, in each layout, against `transformers` on the same dequantised weights."""

import os
from pathlib import Path

import pytest
import tokenizers
import torch

from tests.support.convert import transformers_logits
from tests.support.devices import numa_layout
from tests.support.granite import TEXT, granite_file, granite_gguf, reference_model
from tests.support.oracle import agreement_and_divergence
from tests.support.pipeline import Pipeline
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.gpu]

# For each: the options, and whether the Hopper paths may run.
LAYOUTS = {
    "wholly-on-gpu": ({}, True),
    "shards-streamed-and-cached": ({"gpu_expert_cache": "25%"}, True),
    "two-stages-without-hopper": ({"gpu_expert_cache": "25%", "stages": 2}, False),
}
REPEATABLE = ["--gpu-expert-cache", "0", "--no-expert-streaming", "--no-prefix-cache"]


@pytest.fixture(scope="module")
def path():
    return granite_gguf("Q4_K_M")


@pytest.fixture(scope="module")
def tokens():
    return tokenizers.Tokenizer.from_file(str(granite_file("tokenizer.json"))).encode(TEXT).ids[:600]


@pytest.fixture(scope="module")
def expected(path, tokens):
    return transformers_logits(reference_model(path), tokens)


def ask(server, question, **options):
    messages = [{"role": "user", "content": question}]
    reply = server.client.chat.completions.create(model="any", messages=messages, **{"temperature": 0} | options)
    return reply.choices[0]


def check_answers(server, tokens, expected):
    assert "Paris" in ask(server, "What is the capital of France?", max_tokens=20).message.content
    scored = server.client.completions.create(model="any", prompt=tokens, max_tokens=1, echo=True, logprobs=0)
    ours = -torch.tensor(scored.choices[0].logprobs.token_logprobs[1 : len(tokens)]).mean()
    theirs = torch.nn.functional.cross_entropy(torch.from_numpy(expected[:-1]), torch.tensor(tokens[1:]))
    assert float(ours.exp()) == pytest.approx(float(theirs.exp()), rel=0.02)


@pytest.mark.parametrize(("options", "hopper"), LAYOUTS.values(), ids=LAYOUTS)
def test_teacher_forced_logits_match_transformers(path, tokens, expected, record_property, options, hopper):
    """The last 100 tokens are decoded."""
    options = {"gpu_expert_cache": None, "numa_nodes": None, "expert_threads": 2} | options
    with Pipeline(path, "cuda" if hopper else "cuda-fa2", **options) as pipeline:
        (logits,) = pipeline.logits([tokens], prefill=len(tokens) - 100)
        cost = pipeline.stages[0].device.exchange.cost()
    served = cost.experts_read, cost.experts_uploaded, cost.experts_cached
    assert all(served) if options["gpu_expert_cache"] else not any(served)
    agreement, divergence = agreement_and_divergence(logits, expected)
    record_property("agreement and divergence", (agreement, divergence))
    assert divergence <= 0.02


@pytest.mark.parametrize(("options", "hopper"), LAYOUTS.values(), ids=LAYOUTS)
def test_it_answers_the_openai_client(path, tokens, expected, options, hopper):
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with Server(path, "--device", "cuda", *arguments, env={"KTRAY_HOPPER": str(int(hopper))}) as server:
        check_answers(server.wait_until_ready(), tokens, expected)
        assert ("a GPU cache for" if options else "all experts on the GPU") in server.output


def test_experts_are_pinned_and_held_once_where_read_only_memory_cannot_be_pinned(path, tokens, expected):
    refusing = Path(__file__).parents[1] / "support/no_read_only_pinning"
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(refusing), os.environ.get("PYTHONPATH")]))}
    with Server(path, "--gpu-expert-cache", "25%", "--numa-nodes", numa_layout(1), env=env) as server:
        check_answers(server.wait_until_ready(), tokens, expected)
        assert "copied through buffers" not in server.output
        (shard,) = server.processes("ShardActor")
        held = {each.path: each.rss for each in shard.memory_maps()}
    (copies,) = [size for name, size in held.items() if "ktray-experts" in name]
    assert copies > 0.8 * path.stat().st_size
    assert held[str(path.resolve())] < 0.1 * copies


def test_the_documented_options_give_a_lone_request_the_same_answer_every_time(path):
    assert " ".join(REPEATABLE) in (Path(__file__).parents[2] / "docs/experts.md").read_text()
    question = f"{TEXT}\n\nRetell this in your own words."
    with Server(path, "--device", "cuda", *REPEATABLE) as server:
        server.wait_until_ready()
        for sampling in ({"temperature": 0}, {"temperature": 1, "seed": 7}):
            first, *repeats = (ask(server, question, max_tokens=160, logprobs=True, **sampling) for _ in range(9))
            assert len(first.logprobs.content) > 50
            assert repeats == [first] * 8
