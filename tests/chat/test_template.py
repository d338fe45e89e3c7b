import dataclasses

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ktray.chat.codec import load_codec
from ktray.chat.conversation import Chat, Message, ToolCall
from ktray.chat.errors import TextError
from ktray.errors import ModelError
from tests.chat.chats import WEATHER
from tests.chat.files import byte_tokenizer, encode_chat, shared_file, write_folder

QUESTION = {"role": "user", "content": 'Is 3 < 5 & "é" 文?\n'}
CONVERSATIONS = [
    [QUESTION],
    [{"role": "system", "content": "Be brief."}, QUESTION],
    [QUESTION, {"role": "assistant", "content": "<think>\nhm\n</think>\n\nYes."}, QUESTION],
]
PUBLISHED = [
    "GLM-4.6",
    "Kimi-K2-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "deepseek-ai-DeepSeek-V3.1",
]


def with_oracle(folder, source):
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    oracle.save_pretrained(folder)
    return load_codec(folder), oracle


def assert_renders_as(codec, oracle, conversations, **variables):
    for messages in conversations:
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)
        assert encode_chat(codec, messages) == expected


def test_granite_chats_match_transformers(granite_folder):
    codec = load_codec(granite_folder)
    assert_renders_as(codec, AutoTokenizer.from_pretrained(granite_folder), CONVERSATIONS)
    assert codec.end_tokens == {0}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_match_transformers(tmp_path, name):
    source = shared_file(f"chat-templates/{name}.jinja").read_text()
    variables = {"enable_thinking": True} if "R1" in name else {}
    assert_renders_as(*with_oracle(tmp_path, source), CONVERSATIONS, **variables)


def test_smollm_chats_match_transformers(smollm_folder):
    assert_renders_as(load_codec(smollm_folder), AutoTokenizer.from_pretrained(smollm_folder), CONVERSATIONS)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}{% endgeneration %}\n{% continue %}{% endfor %}",
        "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
        "{{ messages | tojson }}{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true) }}",
        "{{ strftime_now('%Y') | length }} {{ tools is none }} {{ documents is none }} {{ eos_token }}\n",
    ],
)
def test_the_dialect_is_that_of_transformers(tmp_path, source):
    assert_renders_as(*with_oracle(tmp_path, source), CONVERSATIONS)


@pytest.mark.parametrize("name", ["GLM-4.6", "Qwen-Qwen3-0.6B", "Qwen3-Coder"])
def test_tools_calls_and_reasoning_match_transformers(tmp_path, name):
    codec, oracle = with_oracle(tmp_path, shared_file(f"chat-templates/{name}.jinja").read_text())
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø", "days": 2}}}
    answer = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]}
    expected = oracle.apply_chat_template(
        [QUESTION, answer, {"role": "tool", "content": "rain"}],
        tools=[{"type": "function", "function": dataclasses.asdict(WEATHER)}],
        add_generation_prompt=True,
        return_dict=False,
    )
    calls = [ToolCall("a", "weather", '{"city":"Troms\\u00f8","days":2}')]
    messages = [Message(**QUESTION), Message("assistant", "Wait.", "Hm.", calls), Message("tool", "rain")]
    assert codec.prepare_chat(Chat(messages, [WEATHER])).tokens == expected


def test_a_template_changes_only_its_own_copy_of_the_data(tmp_path):
    codec = load_codec(write_folder(tmp_path, chat_template="{% set _ = (seen or []).append(1) %}{{ seen }}"))
    variables = {"seen": [0]}
    assert encode_chat(codec, [QUESTION], template_variables=variables) == [*b"[0, 1]"]
    assert variables == {"seen": [0]}


def test_variables_do_not_replace_the_conversation(tmp_path):
    source = "{{ messages | length }} {{ tools }} {{ add_generation_prompt }} {{ self_ }}"
    variables = {"messages": [], "tools": [1], "add_generation_prompt": False, "chat_template": "x", "self_": 2}
    codec = load_codec(write_folder(tmp_path, chat_template=source))
    assert encode_chat(codec, [QUESTION], template_variables=variables) == [*b"1 None True 2"]


def test_the_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    assert encode_chat(load_codec(write_folder(tmp_path)), [QUESTION]) == [*b"file"]


def test_of_several_templates_the_default_is_used(tmp_path):
    templates = [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]
    assert encode_chat(load_codec(write_folder(tmp_path, chat_template=templates)), [QUESTION]) == [*b"b"]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_chat_that_cannot_be_rendered_names_the_cause(tmp_path, template, cause):
    with pytest.raises(TextError, match=cause):
        encode_chat(load_codec(write_folder(tmp_path, chat_template=template)), [QUESTION])


def test_a_template_that_does_not_parse_is_refused_at_load(tmp_path):
    with pytest.raises(ModelError, match="chat template is invalid at line 2"):
        load_codec(write_folder(tmp_path, chat_template="a\n{% if %}"))
