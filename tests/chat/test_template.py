import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ktray.chat.codec import load_codec
from ktray.chat.errors import TextError
from ktray.errors import ModelError
from ktray.settings import Settings
from tests.chat.files import byte_tokenizer, shared_file, write_folder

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


def assert_renders_as(codec, oracle, conversations):
    for messages in conversations:
        expected = oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        assert codec.encode_chat(messages) == expected


def test_granite_chats_match_transformers(granite_folder):
    codec = load_codec(granite_folder)
    assert_renders_as(codec, AutoTokenizer.from_pretrained(granite_folder), CONVERSATIONS)
    assert codec.end_tokens == {0}


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_match_transformers(tmp_path, name):
    source = shared_file(f"chat-templates/{name}.jinja").read_text()
    oracle = PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=source
    )
    oracle.save_pretrained(tmp_path)
    assert_renders_as(load_codec(tmp_path), oracle, CONVERSATIONS)


def test_smollm_chats_match_transformers(smollm_folder):
    assert_renders_as(load_codec(smollm_folder), AutoTokenizer.from_pretrained(smollm_folder), CONVERSATIONS)


@pytest.mark.parametrize("name", PUBLISHED)
def test_force_think_opens_one_block_with_every_published_template(tmp_path, name):
    settings = Settings(model="m", chat_template=str(shared_file(f"chat-templates/{name}.jinja")), force_think=True)
    codec = load_codec(write_folder(tmp_path), settings)
    prompt = codec.encode_chat([QUESTION])
    text, opening = "".join(map(codec.text_stream().push, prompt)), codec.chat_stream((), prompt).finish()
    assert (text.count("<think>"), text.count("</think>")) == (1, 0)
    assert opening.strip() == "<think>"
    assert text.endswith(opening)


@pytest.mark.parametrize(
    ("template", "force", "prompt", "opening"),
    [
        ("a", False, "a", ""),
        ("a<think>{{ '\\n' }}", False, "a<think>\n", "<think>\n"),
        ("a<think></think>", False, "a<think></think>", ""),
        ("a<think>", True, "a<think>", "<think>"),
        ("a<think> </think> ", True, "a<think>\n", "<think>\n"),
        ("<think>a", True, "<think>a<think>\n", "<think>\n"),
    ],
)
def test_an_answer_begins_with_the_think_tag_that_ends_its_prompt(tmp_path, template, force, prompt, opening):
    codec = load_codec(write_folder(tmp_path, chat_template=template), Settings(model="m", force_think=force))
    tokens = codec.encode_chat([QUESTION])
    assert tokens == [*prompt.encode()]
    assert "".join(map(codec.chat_stream((), tokens).push, b"xy")) == opening + "xy"


def test_the_template_file_wins_over_the_config(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("file")
    assert load_codec(write_folder(tmp_path)).encode_chat([QUESTION]) == [*b"file"]


def test_of_several_templates_the_default_is_used(tmp_path):
    templates = [{"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]
    assert load_codec(write_folder(tmp_path, chat_template=templates)).encode_chat([QUESTION]) == [*b"b"]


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
        load_codec(write_folder(tmp_path, chat_template=template)).encode_chat([QUESTION])


def test_a_template_that_does_not_parse_is_refused_at_load(tmp_path):
    with pytest.raises(ModelError, match="chat template is invalid at line 2"):
        load_codec(write_folder(tmp_path, chat_template="a\n{% if %}"))
