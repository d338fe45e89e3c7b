import json

import pytest
from gguf import TokenType
from tokenizers import processors

from ktray.chat.codec import load_codec
from ktray.chat.overrides import with_portable_overrides
from ktray.errors import ModelError
from ktray.settings import Settings
from tests.chat.files import BOS, EOS, byte_tokenizer, byte_tokens, encode_chat, write_folder, write_gguf

HELLO = [{"role": "user", "content": "hi"}]
HELLO_TOKENS = [BOS, *b"[user]hi[assistant]"]
LINES = "{% for m in messages %}\n{{ m.content }}\n{% endfor %}\né\n"


def load(model, **options):
    return load_codec(model, Settings(model=str(model), **{key: str(value) for key, value in options.items()}))


@pytest.fixture
def model(tmp_path):
    return write_gguf(tmp_path / "model.gguf")


@pytest.fixture
def unreadable_model(tmp_path):
    return write_gguf(tmp_path / "model.gguf", pre="viking", add_bos_token=True, eot_token_id=7)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "other").mkdir()
    return tmp_path / "other"


@pytest.mark.parametrize("form", ["folder", "json", "gguf"])
def test_a_bare_tokenizer_keeps_the_template_bos_and_end_tokens_of_the_model(unreadable_model, folder, form):
    if form == "gguf":
        source = write_gguf(folder / "other.gguf", chat_template=None, bos_token_id=None, eos_token_id=None)
    else:
        byte_tokenizer().save(str(folder / "tokenizer.json"))
        source = folder if form == "folder" else folder / "tokenizer.json"
    codec = load(unreadable_model, tokenizer=source)
    assert encode_chat(codec, HELLO) == HELLO_TOKENS
    assert codec.encode("a") == [BOS, *b"a"]
    assert codec.end_tokens == {7, EOS}


def test_what_the_new_tokenizer_says_wins_and_its_end_tokens_are_added(unreadable_model, folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": 9}')
    codec = load(unreadable_model, tokenizer=write_folder(folder, chat_template="new", add_bos_token=False))
    assert encode_chat(codec, HELLO) == [*b"new"]
    assert codec.end_tokens == {7, 9, EOS}


def test_a_lone_tokenizer_json_brings_its_bos_to_a_model_without_a_tokenizer(tmp_path, folder):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(tmp_path / "mine.json"))
    assert load(folder, tokenizer=tmp_path / "mine.json").encode("a") == [BOS, *b"a"]


def test_a_hub_id_gives_its_tokenizer(granite_folder, folder):
    codec = load(folder, tokenizer="ibm-granite/granite-3.1-1b-a400m-instruct")
    assert encode_chat(codec, HELLO) == encode_chat(load_codec(granite_folder), HELLO)


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path, folder, form):
    (tmp_path / "config.json").write_text('{"vocab_size": 256}')
    model = tmp_path if form == "folder" else write_gguf(tmp_path / "m.gguf", tokens=byte_tokens(), token_type=None)
    with pytest.raises(ModelError, match=r"has 259 tokens, but the vocabulary of .* has 256"):
        load(model, tokenizer=write_folder(folder))


def test_the_padding_of_a_gguf_does_not_count_as_tokens(model, folder):
    tokens = [*byte_tokens(), *(f"[PAD{index}]" for index in range(9))]
    kinds = [TokenType.NORMAL] * 256 + [TokenType.UNUSED] * 9
    padded = write_gguf(folder / "padded.gguf", tokens=tokens, token_type=kinds)
    assert load(model, tokenizer=padded).encode("a") == [*b"a"]


@pytest.mark.parametrize("name", ["/no/such/folder", "models/tokenizer.json", "typo"])
def test_a_tokenizer_that_is_not_there_is_refused(model, name):
    with pytest.raises(ModelError, match=f"--tokenizer {name} does not exist"):
        load(model, tokenizer=name)


def test_a_folder_without_a_tokenizer_is_refused(model, folder):
    (folder / "config.json").write_text("{}")
    with pytest.raises(ModelError, match="--tokenizer"):
        load(model, tokenizer=folder)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.jinja", LINES.encode()),
        ("notepad.txt", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("powershell.jinja", LINES.replace("\n", "\r\n").encode("utf-16")),
        ("tokenizer_config.json", json.dumps({"chat_template": LINES}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_template_file_is_read_as_people_save_it(model, folder, name, content):
    (folder / name).write_bytes(content)
    assert encode_chat(load(model, chat_template=folder / name), HELLO) == [*"hi\né".encode()]


def test_a_template_may_be_given_itself_and_replaces_a_broken_one(tmp_path):
    model = write_gguf(tmp_path / "model.gguf", chat_template="{% if %}")
    codec = load(model, chat_template="{{ messages[0].content }}" + "x" * 5000)
    assert encode_chat(codec, HELLO) == [*b"hi", *b"x" * 5000]


@pytest.mark.parametrize("name", ["tempalte.jinja", "chatml", "~nobody-at-all/t.jinja"])
def test_a_mistyped_path_is_not_taken_for_a_template(model, name):
    with pytest.raises(ModelError, match="neither a file that exists nor a template"):
        load(model, chat_template=name)


@pytest.mark.parametrize(("name", "content"), [("empty.jinja", ""), ("notes.txt", "chatml"), ("config.json", "{}")])
def test_a_file_without_a_template_is_refused(model, folder, name, content):
    (folder / name).write_text(content)
    with pytest.raises(ModelError, match=f"{name} holds no Jinja template"):
        load(model, chat_template=folder / name)


def test_a_template_for_a_model_without_a_tokenizer_is_refused(folder):
    with pytest.raises(ModelError, match="add --tokenizer"):
        load(folder, chat_template="{{ 1 }}")


def test_relative_paths_still_work_from_another_folder(unreadable_model, folder, monkeypatch):
    (write_folder(folder) / "t.jinja").write_text("{{ 1 + 1 }}")
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder))
    settings = with_portable_overrides(Settings(model="m", tokenizer="other", chat_template="~/t.jinja"))
    monkeypatch.undo()
    assert encode_chat(load_codec(unreadable_model, settings), HELLO) == [BOS, *b"2"]
