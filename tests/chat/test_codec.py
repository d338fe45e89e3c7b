import json
import subprocess
import sys

import pytest
from gguf import TokenType
from tokenizers import decoders, processors

from ktray.chat.codec import load_codec
from ktray.chat.conversation import Chat
from ktray.chat.errors import TextError
from ktray.errors import ModelError
from tests.chat.files import BOS, EOS, THINK, byte_tokenizer, byte_tokens, encode_chat, write_folder, write_gguf

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=["folder", "gguf"])
def make_codec(request, tmp_path):
    if request.param == "folder":
        return lambda **config: load_codec(write_folder(tmp_path, **config))
    return lambda **config: load_codec(write_gguf(tmp_path / "model.gguf", **config))


def with_control_tokens(folder, form, extra):
    if form == "folder":
        tokenizer = byte_tokenizer()
        tokenizer.add_special_tokens(extra)
        return load_codec(write_folder(folder, tokenizer))
    tokens = [*byte_tokens(), "<s>", "</s>", "<thínk>", *extra]
    kinds = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * (3 + len(extra))
    return load_codec(write_gguf(folder / "model.gguf", tokens=tokens, token_type=kinds))


def decode(codec, tokens):
    stream = codec.text_stream()
    return "".join(map(stream.push, tokens)) + stream.finish()


def test_added_tokens_are_matched_whole_and_only_control_tokens_are_hidden(make_codec):
    codec = make_codec()
    tokens = codec.encode("é<thínk>\0 </s>")
    assert tokens == [*"é".encode(), THINK, 0, 32, EOS]
    assert decode(codec, tokens) == "é<thínk>\0 "


def test_ids_beyond_the_tokenizer_add_no_text(make_codec):
    assert decode(make_codec(), [*b"a", 100_000, *b"b"]) == "ab"


def test_a_model_that_wants_a_bos_gets_exactly_one(make_codec):
    codec = make_codec(add_bos_token=True)
    assert codec.encode("a") == codec.encode("<s>a") == [BOS, *b"a"]
    assert encode_chat(codec, HELLO) == [BOS, *b"[user]hi[assistant]"]
    assert encode_chat(make_codec(add_bos_token=True, chat_template="a"), HELLO) == [BOS, *b"a"]
    assert encode_chat(make_codec(add_bos_token=True, chat_template="\n{{ bos_token }}a"), HELLO) == [BOS, *b"a"]


def test_the_bos_can_be_left_out(make_codec):
    assert make_codec(add_bos_token=True).encode("a", add_bos=False) == [*b"a"]


def test_half_a_surrogate_pair_becomes_a_replacement_character(make_codec):
    assert make_codec().encode("a\ud83d") == [*"a\ufffd".encode()]


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_control_tokens_are_spelt_out_on_request_and_markers_are_shown_to_grammars(tmp_path, form):
    codec = with_control_tokens(tmp_path, form, ["<|tool_call|>"])
    assert [*map(codec.piece, [97, BOS, THINK + 1, 999])] == [b"a", b"", b"", b""]
    assert [*map(codec.spelling, [97, BOS, THINK + 1, 999])] == [b"a", b"<s>", b"<|tool_call|>", b""]
    assert codec.vocabulary.pieces[THINK + 1] == b"<|tool_call|>"


def test_sampling_defaults_are_the_valid_ones_of_the_generation_config(tmp_path):
    config = {"temperature": 0.6, "top_k": 20.0, "top_p": 1.5, "min_p": "0", "repetition_penalty": True, "other": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    assert load_codec(write_folder(tmp_path)).sampling_defaults == {"temperature": 0.6, "top_k": 20}


def test_a_gguf_has_sampling_defaults_too(tmp_path):
    sampling = {"temp": 0.6, "top_k": 40, "top_p": float("nan"), "min_p": 0.05, "penalty_repeat": 1.1}
    codec = load_codec(write_gguf(tmp_path / "model.gguf", sampling=sampling))
    assert codec.sampling_defaults == {"temperature": 0.6, "top_k": 40, "min_p": 0.05, "repetition_penalty": 1.1}


def test_a_model_that_wants_no_bos_gets_none(make_codec):
    assert make_codec(add_bos_token=False).encode("a") == [*b"a"]


def test_a_post_processor_may_ask_for_the_bos_but_adds_no_eos(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    assert load_codec(write_folder(tmp_path, tokenizer)).encode("a") == [BOS, *b"a"]


def test_saved_truncation_and_padding_do_not_touch_prompts(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    assert load_codec(write_folder(tmp_path, tokenizer)).encode("abcd") == [*b"abcd"]


def test_a_folder_ends_on_the_tokens_of_all_three_configs(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (tmp_path / "config.json").write_text('\ufeff{"eos_token_id": 0}')
    assert load_codec(write_folder(tmp_path)).end_tokens == {0, 1, 2, EOS}


def test_a_gguf_ends_on_eos_eot_eom_and_well_known_control_tokens(tmp_path):
    tokens = [*byte_tokens(), "<|endoftext|>", "[EOS]", "<|fim|>"]
    path = write_gguf(tmp_path / "model.gguf", tokens=tokens, eot_token_id=1, eom_token_id=2)
    assert load_codec(path).end_tokens == {1, 2, 256, EOS}


@pytest.mark.parametrize("form", ["folder", "gguf"])
@pytest.mark.parametrize(
    ("ends", "others"),
    [
        (["<|endoftext|>", "<|user|>", "<|observation|>"], ["[gMASK]", "<sop>", "<|assistant|>"]),
        (["[EOS]", "<|im_end|>", "[EOT]"], ["[BOS]", "<|im_middle|>"]),
        (["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"], ["<|begin_of_text|>", "<|end_header_id|>"]),
    ],
    ids=["glm", "kimi", "llama3"],
)
def test_end_tokens_that_no_config_lists_are_known_by_spelling(tmp_path, form, ends, others):
    codec = with_control_tokens(tmp_path, form, ends + others)
    assert codec.end_tokens == {EOS, *codec.encode("".join(ends))}
    assert len(codec.end_tokens) == 1 + len(ends)


def test_an_ordinary_token_spelt_like_an_end_token_is_none(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", tokens=[*byte_tokens(), "</s>"], token_type=None, eos_token_id=0)
    assert load_codec(path).end_tokens == {0}


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_think_tags_are_shown_even_as_control_tokens(tmp_path, form):
    codec = with_control_tokens(tmp_path, form, ["<think>", "</think>"])
    assert decode(codec, [THINK + 1, *b"a", THINK + 2]) == "<think>a</think>"


@pytest.mark.parametrize("model", ["folder", None, "none", "no_vocab"])
def test_a_model_without_a_tokenizer_speaks_token_ids(tmp_path, model):
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": EOS}))
    codec = load_codec(tmp_path if model == "folder" else write_gguf(tmp_path / "model.gguf", model=model))
    assert decode(codec, [5, 1234]) == "5 1234 "
    assert codec.end_tokens == {EOS}
    for call, argument in [
        (codec.encode, "a"),
        (codec.prepare_chat, Chat([])),
        (codec.json_grammar, {}),
        (codec.text_stream, ["a"]),
    ]:
        with pytest.raises(TextError, match="need a tokenizer"):
            call(argument)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "viking"}, "pre-tokenizer 'viking'.*refact.*--tokenizer"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "t5"}, "'t5' tokenizer.*--tokenizer"),
        ({"model": "llama"}, "259 tokens but 0 scores"),
        ({"tokens": [1, 2]}, "damaged: tokenizer.ggml.tokens"),
        ({"eos_token_id": "2"}, "damaged: tokenizer.ggml.eos_token_id"),
        ({"tokens": None}, "no tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "259 tokens but 1 token types"),
        ({"merges": ["no such"]}, "damaged tokenizer"),
    ],
)
def test_an_unusable_gguf_tokenizer_is_refused_by_name(tmp_path, keys, cause):
    with pytest.raises(ModelError, match=cause):
        load_codec(write_gguf(tmp_path / "model.gguf", **keys))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b"version https://git-lfs"),
        ("tokenizer_config.json", b"{"),
        ("config.json", b"[]"),
        ("generation_config.json", b'{"eos_token_id": "2"}'),
        ("chat_template.jinja", b"\xff"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, content):
    (write_folder(tmp_path) / name).write_bytes(content)
    with pytest.raises(ModelError, match=name):
        load_codec(tmp_path)


def test_a_tokenizer_of_another_kind_is_refused(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(ModelError, match="WordPiece"):
        load_codec(write_folder(tmp_path, tokenizer))


def test_a_folder_with_only_a_sentencepiece_model_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").touch()
    with pytest.raises(ModelError, match=r"tokenizer\.model.*--tokenizer"):
        load_codec(tmp_path)


def test_serving_a_chat_imports_no_torch_transformers_or_ray(tmp_path):
    script = (
        "import sys, pathlib, ktray.api.app, ktray.chat.codec as codec\n"
        "from ktray.chat.conversation import Chat, Message\n"
        "assert codec.load_codec(pathlib.Path(sys.argv[1])).prepare_chat(Chat([Message('user', 'hi')], schema={}))\n"
        "print([name for name in ('torch', 'transformers', 'ray') if name in sys.modules])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, write_folder(tmp_path)], text=True)
    assert output.strip() == "[]"
