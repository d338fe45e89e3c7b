"""What evaluation harnesses need: batches, echo, log-probabilities and the tokenizer."""

import pytest

from ktray.messages.generation import Logprobs, Output
from tests.api.server import CONTEXT, VOCAB
from tests.chat.files import BOS


def scoring(request):
    """Each token's log-probability is minus its id."""

    def scores(tokens):
        return tuple(Logprobs(-float(token), ((122, -0.5),)[: request.logprobs]) for token in tokens)

    of_prompt = () if request.prompt_logprobs is None else scores(request.prompt[1:])
    first = Output((33,), "length" if request.max_tokens == 1 else None, 0, scores([33]), of_prompt)
    return [first, Output((63,), "length", logprobs=scores([63]))]


def test_a_batch_of_prompts_has_n_choices_each_in_order(server):
    server.engine.script = lambda request: [Output(request.prompt[-1:], "length", cached_tokens=1)]
    answer = server.complete(prompt=["ab", [99], "def"], n=2, seed=1)
    assert [(choice.index, choice.text) for choice in answer.choices] == [*enumerate("bbccff")]
    usage = answer.usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens) == (6, 3, 6)
    assert len({request.sampling.seed for request in server.engine.requests}) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["aéb", [*"aéb".encode()]])
def test_echo_has_the_prompts_logprobs_and_offsets(server, prompt, stream):
    server.engine.script = scoring
    answer = server.complete(prompt=prompt, echo=True, logprobs=1, stream=stream)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]

    def joined(name):
        return [value for choice in choices for value in getattr(choice.logprobs, name)]

    assert "".join(choice.text for choice in choices) == "aéb!?"
    assert joined("tokens") == ["a", "bytes:\\xc3", "bytes:\\xa9", "b", "!", "?"]
    assert joined("token_logprobs") == [None, -0xC3, -0xA9, -98, -33, -63]
    assert joined("text_offset") == [0, 1, 1, 2, 3, 4]
    assert (joined("top_logprobs")[0], joined("top_logprobs")[3]) == (None, {"z": -0.5, "b": -98})


def test_a_prompt_can_be_scored_without_an_answer(server):
    server.engine.script = scoring
    answer = server.complete(prompt="ab", echo=True, logprobs=0, max_tokens=0)
    (choice,) = answer.choices
    assert (choice.text, choice.logprobs.token_logprobs, choice.finish_reason) == ("ab", [None, -98], "length")
    assert answer.usage.completion_tokens == 0


def test_without_echo_only_the_answer_is_scored(server):
    server.engine.script = scoring
    logprobs = server.complete(prompt="ab", logprobs=0).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset, server.engine.request.prompt_logprobs) == (["!", "?"], [2, 3], None)


def test_the_log_probabilities_of_one_request_are_bounded(agent):
    body = {"prompt": [[1] * 10_000] * 10, "echo": True, "logprobs": 20}
    status, answer = agent.call("POST", "/v1/completions", body)
    assert (status, answer["error"]["param"], agent.engine.request) == (400, "logprobs", None)


def test_text_and_conversations_are_tokenised_and_spelt_again(server):
    assert server.call("POST", "/tokenize", {"prompt": "é"})[1] == {
        "tokens": [195, 169],
        "count": 2,
        "max_model_len": CONTEXT,
    }
    tokens = server.call("POST", "/tokenize", {"messages": [{"role": "user", "content": "é" * CONTEXT}]})[1]["tokens"]
    assert tokens[0] == BOS
    assert server.call("POST", "/detokenize", {"tokens": tokens})[1] == {
        "prompt": f"<s>[user]{'é' * CONTEXT}[assistant]"
    }
    assert server.call("POST", "/detokenize", {"tokens": [VOCAB]})[0] == server.call("POST", "/tokenize", {})[0] == 400
