"""Fields of other servers, and schemas as libraries write them, change real Granite's answer as they say."""

import json
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest

from tests.support.granite import GRANITE

COLOUR = {
    "type": "object",
    "properties": {"colour": {"type": "string"}},
    "required": ["colour"],
    "additionalProperties": False,
}
COUNTING = {"model": GRANITE, "prompt": "1, 2, 3, 4,", "temperature": 0}


def user(text):
    return [{"role": "user", "content": text}]


def chat(server, text, max_tokens=40, **fields):
    options = {"messages": user(text), "max_tokens": max_tokens, "extra_body": {"temperature": 0} | fields}
    return server.client.chat.completions.create(model=GRANITE, **options).choices[0].message.content


def count_on(server, **fields):
    answer = server.client.completions.create(**COUNTING, extra_body=fields)
    return answer.choices[0].text, answer.usage.completion_tokens


def token_of(server, text):
    (token,) = server.client.post(f"{server.url}/tokenize", body={"prompt": text}, cast_to=object)["tokens"]
    return token


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}


def test_schemas_under_vllms_and_anthropics_names(server):
    jsonschema.validate(json.loads(chat(server, "Name a colour.", 12, guided_json=COLOUR)), COLOUR)
    fields = {"temperature": 0, "output_format": {"type": "json_schema", "schema": COLOUR}}
    message = server.anthropic.messages.create(
        model=GRANITE, messages=user("Name a colour."), max_tokens=16, extra_body=fields
    )
    jsonschema.validate(json.loads(message.content[0].text), COLOUR)


def test_a_recursive_grammar_and_a_choice(server):
    nested = 'root ::= "(" (root | word "s") ")"\nword ::= [a-z]{2,6}'
    answer = chat(server, "Write the word cats in brackets.", grammar=nested)
    assert re.fullmatch(r"\(+[a-z]{2,6}s\)+", answer)
    assert answer.count("(") == answer.count(")")
    options = {"temperature": 0, "guided_choice": ["Lyon", "Paris"]}
    assert server.ollama.chat(GRANITE, user("The capital of France?"), options=options).message.content == "Paris"


def test_lengths_and_stops(server):
    assert count_on(server, n_predict=3) == (" 5,", 3)
    assert count_on(server, stop_token_ids=[token_of(server, "6")])[0] == " 5, "
    assert count_on(server, stop=",", min_tokens=4)[0] == " 5, 6"
    assert count_on(server, max_tokens=-1, stop=" 11")[1] > 16
    assert count_on(server, logit_bias={"0": 100}, min_tokens=3) == (" 5,", 4)  # Granite's end token


def test_bad_words_and_a_window_for_the_repeat_penalty(server):
    question = "What is the capital of France? Answer in one word."
    assert "Paris" in chat(server, question, 6)
    assert not re.search(r"\bParis\b", chat(server, question, 6, bad_words=["Paris"]))
    assert count_on(server, n_predict=6, repeat_penalty=50, repeat_last_n=1)[0] == " 5, 6,"
    assert "," not in count_on(server, n_predict=6, repeat_penalty=50)[0]


def test_seed_minus_one_is_random(server):
    assert len({chat(server, "Invent a name for a boat.", 8, seed=-1, temperature=1.5) for _ in range(3)}) > 1


@pytest.mark.slow
def test_pattern_properties_that_leave_no_other_name(server):
    schema = {
        "type": "object",
        "properties": {"name": {"type": "string"}},
        "required": ["name"],
        "additionalProperties": False,
        "patternProperties": {"^name$": {"type": "string"}},
    }
    answer = chat(server, "Give the name and age of a cat as JSON.", 60, response_format=as_format(schema))
    jsonschema.validate(json.loads(answer), schema)


@pytest.mark.slow
def test_pydantics_uuid_path_and_set_and_zods_record(server):
    class Backup(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        folder: Path
        days: set[str]

    question = "As JSON: a backup of the folder /home, with the days exactly as given: Monday, Monday, Friday, Monday."
    answer = chat(server, question, 150, response_format=as_format(Backup.model_json_schema()))
    assert Backup.model_validate_json(answer).folder == Path("/home")
    assert json.loads(answer)["days"] == ["Monday", "Friday"]
    record = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}}
    answer = chat(server, "As JSON: Ann is 31 and Bob is 45.", response_format=as_format(record))
    assert sorted(json.loads(answer).values()) == [31, 45]


def test_a_deferred_tool_is_not_counted(server):
    def count(*tools):
        return server.anthropic.messages.count_tokens(model=GRANITE, messages=user("Hello"), tools=tools).input_tokens

    find, stock = ({"name": name, "input_schema": COLOUR} for name in ("find_tool", "count_stock"))
    assert count(find) == count(find, stock | {"defer_loading": True}) < count(find, stock)


def test_responses_read_an_agents_message_and_give_logprobs(server):
    task = [{"type": "input_text", "text": "Name the capital of Portugal in one word."}]
    items = [
        *user("You are a worker."),
        {"type": "agent_message", "author": "/lead", "recipient": "/a", "content": task},
    ]
    wanted = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = server.client.responses.create(model=GRANITE, input=items, temperature=0, max_output_tokens=12, **wanted)
    (text,) = response.output[0].content
    assert "Lisbon" in text.text
    assert "".join(each.token for each in text.logprobs) == text.text
    assert all(each.logprob == each.top_logprobs[0].logprob > each.top_logprobs[1].logprob for each in text.logprobs)
