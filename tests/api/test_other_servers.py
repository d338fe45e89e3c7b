"""The fields of llama.cpp, vLLM, SGLang and Ollama, in every protocol: each is enforced, neutral or refused."""

import json

import pytest
from llguidance import LLMatcher

from ktray.chat.codec import load_codec
from ktray.chat.grammar_tokenizer import grammar_tokenizer
from ktray.messages.generation import Output, Steering
from tests.api.samples import AGENT_CONTEXT, AGENT_TEMPLATE, ASK, CALLS, CITY, WEATHER
from tests.api.server import serve
from tests.chat.files import BOS, EOS, write_folder

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BODIES = {
    CHAT: {"messages": ASK},
    COMPLETIONS: {"prompt": "Rain?"},
    "/v1/responses": {"input": "Rain?"},
    "/v1/messages": {"messages": ASK},
    "/api/chat": {"messages": ASK, "stream": False},
    "/api/generate": {"prompt": "Rain?", "raw": True, "stream": False},
}
every_route = pytest.mark.parametrize("path", BODIES)
YES_OR_NO, OSLO = 'root ::= "yes" | "no"', '{"city": "Oslo"}'


def post(server, path, fields):
    return server.call("POST", path, BODIES[path] | ({"options": fields} if path.startswith("/api/") else fields))


def sent(server, path, **fields):
    status, answer = post(server, path, fields)
    assert status == 200, answer
    return server.engine.request


def refusal(server, path, **fields):
    status, answer = post(server, path, fields)
    assert (status, server.engine.request) == (400, None), answer
    return json.dumps(answer)


def allowed(server, texts):
    """By the last request's grammar."""
    tokenizer = grammar_tokenizer(server.codec.vocabulary, server.codec.end_tokens)
    matchers = ((text, LLMatcher(tokenizer, server.engine.request.steering.grammar, log_level=0)) for text in texts)
    return [text for text, each in matchers if each.consume_tokens([*text.encode()]) and each.is_accepting()]


@every_route
def test_each_name_for_a_grammar_or_a_schema_is_enforced(agent, path):
    words, cities, compact = ["yes", "no"], [OSLO, '{"city":"Oslo"}'], ['{"city":"Oslo"}']
    cases = [
        *(({name: YES_OR_NO}, words) for name in ("grammar", "guided_grammar", "ebnf")),
        *(({name: "yes|no"}, words) for name in ("regex", "guided_regex")),
        *(({name: schema}, cities) for name in ("json_schema", "guided_json") for schema in (CITY, json.dumps(CITY))),
        ({"guided_choice": words}, words),
        ({"structured_outputs": {"grammar": YES_OR_NO}}, words),
        ({"structured_outputs": {"regex": "yes|no"}}, words),
        ({"structured_outputs": {"choice": words}}, words),
        ({"structured_outputs": {"json": CITY}}, cities),
        ({"structured_outputs": {"json_object": True}}, [*cities, "{}"]),
        ({"structured_outputs": {"json": CITY, "disable_any_whitespace": True}}, compact),
        ({"guided_json": CITY, "guided_whitespace_pattern": "\t"}, compact),
        ({"response_format": {"type": "json_object"}, "json_schema": CITY}, cities),
        ({"grammar": YES_OR_NO, "guided_grammar": YES_OR_NO}, words),
    ]
    for fields, texts in cases:
        sent(agent, path, **fields)
        assert allowed(agent, [*words, "maybe", " yes", *cities, "{}"]) == texts, fields


@every_route
def test_an_empty_constraint_is_none(agent, path):
    texts = ("grammar", "ebnf", "regex", "guided_grammar", "guided_regex", "guided_whitespace_pattern")
    others = dict.fromkeys(texts, "") | {"guided_choice": [], "response_format": {}}
    for empty in ({}, "{}", "", " "):
        inner = {"json": empty, "regex": "", "grammar": "", "choice": [], "json_object": False}
        request = sent(agent, path, json_schema=empty, guided_json=empty, structured_outputs=inner, **others)
        assert request.steering == Steering()
    sent(agent, path, json_schema={}, grammar=YES_OR_NO)
    assert allowed(agent, ["yes", "{}"]) == ["yes"]


def test_a_grammar_waits_for_the_end_of_reasoning_and_keeps_its_leading_space(agent):
    steering = sent(agent, CHAT, grammar=YES_OR_NO, reasoning_effort="high").steering
    assert steering.in_reasoning
    assert agent.prompt.endswith("<think>\n")
    agent.says(" yes")
    assert post(agent, COMPLETIONS, {"grammar": 'root ::= " yes"'})[1]["choices"][0]["text"] == " yes"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"grammar": YES_OR_NO, "guided_json": CITY}, "guided_json and grammar both"),
        ({"grammar": YES_OR_NO, "tools": [{"type": "function", "function": WEATHER}]}, "no way to call a tool"),
        ({"grammar": "root ::= other"}, r"other is not defined"),
        ({"guided_regex": "(?=a)"}, "look-around"),
        ({"guided_json": "{"}, "must be a JSON schema"),
        ({"guided_json": {"type": "wizard"}}, '"param": "guided_json"'),
        ({"grammar": "a" * 300_000}, "262,144"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag is not supported"),
        ({"stop_token_ids": [300]}, '"param": "stop_token_ids"'),
        ({"allowed_token_ids": [-1]}, '"param": "allowed_token_ids"'),
        ({"min_tokens": 5, "max_tokens": 4}, "only 4"),
        ({"min_new_tokens": 5, "max_tokens": 4}, "only 4"),
        ({"max_tokens": -2}, "greater than or equal to -1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(agent, fields, cause):
    assert cause in refusal(agent, CHAT, **fields)


@every_route
def test_steering_fields_reach_the_engine(agent, path):
    fields = {"min_tokens": 2, "bad_words": [" rain", ""], "allowed_token_ids": [5, 6], "logit_bias": [[7, False]]}
    request = sent(agent, path, stop_token_ids=[9], **fields)
    assert request.steering == Steering(((7, -100),), min_tokens=2, bad_words=("rain",), allowed_tokens=(5, 6))
    assert request.stop_tokens == {9, *agent.codec.end_tokens}
    assert sent(agent, path, min_new_tokens=3).steering == Steering(min_tokens=3)
    assert sent(agent, path, stop_token_ids=[9], ignore_eos=True).stop_tokens == {9}
    assert EOS in sent(agent, path, allowed_token_ids=[5], grammar=YES_OR_NO).steering.allowed_tokens


@every_route
def test_repeat_penalty_has_llama_cpps_window(agent, path):
    for fields, steering in [
        ({"repeat_penalty": 1.2}, Steering(repetition_penalty=1.2, penalty_window=64)),
        ({"repeat_penalty": 1.2, "repeat_last_n": 8}, Steering(repetition_penalty=1.2, penalty_window=8)),
        ({"repeat_penalty": 1.2, "repeat_last_n": -1}, Steering(repetition_penalty=1.2)),
        ({"repeat_penalty": 1.2, "presence_penalty": 1, "repeat_last_n": 0}, Steering()),
        ({"repetition_penalty": 1.2}, Steering(repetition_penalty=1.2)),
        ({"repetition_penalty": 1.2, "repeat_last_n": 8}, Steering(repetition_penalty=1.2, penalty_window=8)),
        (
            {"repetition_penalty": 1.2, "repeat_penalty": 1.2, "frequency_penalty": 1, "repeat_last_n": 0},
            Steering(repetition_penalty=1.2, frequency_penalty=1),
        ),
    ]:
        assert sent(agent, path, **fields).steering == steering


@every_route
def test_minus_one_is_a_random_seed_and_all_the_room(agent, path):
    assert len({sent(agent, path, seed=-1).sampling.seed for _ in range(3)}) == 3
    for name in ("max_tokens", "n_predict"):
        request = sent(agent, path, **{name: -1})
        assert request.max_tokens == AGENT_CONTEXT - len(request.prompt)
    assert sent(agent, path, n_predict=3, max_tokens=9).max_tokens == 3
    assert sent(agent, path, n_predict=-1, max_tokens=9).max_tokens == 9


@every_route
@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"stop": [";"]}, "a"),
        ({"stop": [";"], "min_tokens": 2}, "a;b"),
        ({"stop": [";"], "min_tokens": 4}, "a;b;c"),
        ({"stop": ["b;"], "include_stop_str_in_output": True}, "a;b;"),
        ({"stop_token_ids": [ord("!")], "no_stop_trim": True}, "a;b;c!"),
    ],
)
def test_a_stop_waits_for_min_tokens_and_can_be_kept(agent, path, fields, text):
    agent.engine.script = [Output(tuple(b"a;b")), Output(tuple(b";c!"), "stop")]
    assert f'"{text}"' in json.dumps(post(agent, path, fields)[1])


def test_a_stop_string_that_is_a_control_token_also_waits_for_min_tokens(agent):
    agent.engine.script = [Output((97, BOS, 98, BOS, 99), "length")]
    (choice,) = post(agent, COMPLETIONS, {"stop": "<s>", "min_tokens": 2})[1]["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


# What llama.cpp's page, Open WebUI and vLLM's clients send when nothing is asked of these.
NEUTRAL = {
    **{"mirostat": 0, "mirostat_tau": 5.0, "mirostat_eta": 0.1, "typical_p": 1.0, "tfs_z": 1, "top_n_sigma": -1},
    **{"dry_multiplier": 0.0, "dry_base": 1.75, "dry_allowed_length": 2, "dry_sequence_breakers": ["\n"]},
    **{"xtc_probability": 0, "xtc_threshold": 0.1, "dynatemp_range": 0, "dynatemp_exponent": 1, "min_keep": 0},
    **{"lora": [{"id": 0, "scale": 0.0}], "lora_path": None, "n_probs": 0, "grammar_lazy": False, "n": 1},
    **{"grammar": "", "logit_bias": [], "repeat_penalty": 1.0, "repeat_last_n": 64, "min_tokens": 0, "bad_words": []},
    **{"stop_token_ids": [], "guided_choice": [], "structured_outputs": {}, "use_beam_search": False, "echo": False},
    **{"skip_special_tokens": True, "modalities": ["text"], "functions": [], "reasoning_format": "auto"},
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}
UNBUILT = {
    **{"mirostat": 2, "typical_p": 0.9, "tfs_z": 0.9, "top_n_sigma": 1, "dry_multiplier": 0.8, "xtc_probability": 0.5},
    **{"lora": [{"id": 0, "scale": 1}], "lora_path": "a", "dynatemp_range": 0.5, "samplers": "tk", "n_probs": 3},
    **{"grammar_lazy": True, "use_beam_search": True, "skip_special_tokens": False, "truncate_prompt_tokens": 9},
    **{"prompt_logprobs": 0, "logits_processors": ["a"], "stop_regex": "a", "chat_template": "a", "do_sample": False},
    **{"add_generation_prompt": False, "modalities": ["audio"], "web_search_options": {}, "top_a": {"odd": 1}},
    **{"thread": {"type": "continue"}, "mcp_servers": [{}], "multi_agent": {"enabled": True}, "moderation": {}},
}


@every_route
def test_neutral_values_leave_a_request_plain_and_others_are_refused_by_name(agent, path):
    for name, value in UNBUILT.items():
        assert f"{name} is not supported" in refusal(agent, path, **{name: value})
    assert sent(agent, path, **NEUTRAL).steering == Steering()


def test_a_field_of_one_protocol_is_refused_in_those_that_lack_it(agent):
    for path, fields in [
        (CHAT, {"echo": True}),
        ("/v1/messages", {"n": 2}),
        ("/api/generate", {"tool_choice": "required"}),
        ("/v1/responses", {"prompt": {"id": "a"}}),
    ]:
        assert "is not supported" in refusal(agent, path, **fields)
    assert agent.call("POST", "/api/generate", BODIES["/api/generate"] | {"context": [1]})[0] == 400


def test_ollamas_options_count_at_the_top_level_too_where_a_salt_wins(agent):
    def sent_with(path, **fields):
        assert agent.call("POST", path, BODIES[path] | fields)[0] == 200
        return agent.engine.request

    for path in ("/api/chat", "/api/generate"):
        assert sent_with(path, cache_salt="outer").cache_salt == "outer"
        assert sent_with(path, options={"cache_salt": "inner"}, cache_salt="").cache_salt == "inner"
        request = sent_with(path, cache_salt="outer", seed=1, min_tokens=1, options={"cache_salt": "inner", "seed": 2})
        assert (request.cache_salt, request.sampling.seed, request.steering.min_tokens) == ("outer", 2, 1)
        assert agent.call("POST", path, BODIES[path] | {"mirostat": 1})[0] == 400


def test_ollamas_numbers_may_be_strings(agent):
    assert agent.call("POST", "/api/chat", BODIES["/api/chat"] | {"temperature": "0.7"})[0] == 200
    assert agent.engine.request.sampling.temperature == 0.7
    for odd in ("nan", "inf", "warm"):
        assert post(agent, "/api/chat", {"temperature": odd})[0] == 400


def test_ollamas_chat_takes_a_tool_choice(agent):
    body = BODIES["/api/chat"] | {"tools": [{"type": "function", "function": WEATHER}]}
    assert agent.call("POST", "/api/chat", body | {"tool_choice": "required"})[0] == 200
    assert allowed(agent, [CALLS[0], "Yes."]) == [CALLS[0]]
    assert agent.call("POST", "/api/chat", body | {"tool_choice": "none"})[0] == 200
    assert "weather" not in agent.prompt


OFF, USUAL = ("<think></think>", None), ("[assistant]", None)
# The fields, how the prompt then ends, and the budget.
REASONING = [
    *(({name: False}, *OFF) for name in ("enable_thinking", "think", "thinking", "reasoning")),
    *(({name: "low"}, "<think>\n", 2048) for name in ("reasoning_effort", "think", "thinking", "reasoning")),
    *(({name: 7}, "<think>\n", 7) for name in ("thinking_token_budget", "thinking_budget", "reasoning_budget")),
    ({"reasoning_effort": "none"}, *OFF),
    ({"thinking": {"type": "disabled"}}, *OFF),
    ({"reasoning": {"enabled": False}}, *OFF),
    ({"chat_template_kwargs": {"enable_thinking": False}}, *OFF),
    ({"reasoning": {"effort": "low"}}, "<think>\n", 2048),
    ({"thinking": True, "reasoning_effort": "low"}, "<think>\n", 2048),
    ({"reasoning_effort": "low", "thinking_token_budget": 7}, "<think>\n", 7),
    *(({name: value}, *USUAL) for name in ("thinking", "reasoning") for value in (True, "high")),
    ({"reasoning": {"effort": "auto", "max_tokens": -1}}, *USUAL),
    ({"thinking": {"type": "enabled", "budget_tokens": -1}}, *USUAL),
    ({"thinking_budget_tokens": -1}, *USUAL),
]
every_chat_route = pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/api/chat"])


@every_chat_route
def test_every_servers_fields_for_reasoning_count(agent, path):
    for fields, ending, budget in REASONING:
        assert agent.call("POST", path, BODIES[path] | fields)[0] == 200, fields
        assert agent.engine.request.steering.reasoning_budget == budget, fields
        assert agent.prompt.endswith(ending), fields


@every_chat_route
@pytest.mark.parametrize("fields", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_reasoning_can_be_left_out_of_the_answer(agent, path, fields):
    agent.says("<think>Let me see.</think>No.")
    answer = json.dumps(post(agent, path, fields)[1])
    assert ('"No."' in answer, "Let me see." in answer) == (True, False)
    assert path != CHAT or '"reasoning_tokens": 18' in answer


def test_a_document_may_be_a_string(tmp_path):
    template = "{% for each in documents %}[{{ each.text }}]{% endfor %}" + AGENT_TEMPLATE
    with serve(load_codec(write_folder(tmp_path, chat_template=template))) as server:
        sent(server, CHAT, documents=["a", {"text": "b"}])
        assert server.prompt.startswith("[a][b][user]")


def test_tokenize_refuses_only_what_would_change_the_tokens(agent):
    status, answer = agent.call("POST", "/tokenize", {"messages": ASK, "add_generation_prompt": False})
    assert (status, answer["error"]["param"]) == (400, "add_generation_prompt")
    for body in ({"messages": ASK, "mirostat": 2}, {"prompt": "a", "add_generation_prompt": False}):
        assert agent.call("POST", "/tokenize", body)[0] == 200


def test_verbosity_and_template_variables_reach_the_prompt(agent):
    sent(agent, CHAT, verbosity="auto")
    assert agent.prompt.startswith("[user]")
    sent(agent, CHAT, verbosity="low")
    assert agent.prompt.startswith("[system]Keep your answers short.[user]")
    sent(agent, "/v1/responses", instructions="Be kind.", text={"verbosity": "high"})
    assert agent.prompt.startswith("[system]Be kind.\n\nGive thorough")
    for path in ("/v1/responses", "/v1/messages", "/api/chat"):
        sent(agent, path, chat_template_kwargs={"house": "mine"})
        assert agent.prompt.startswith("[mine]")
