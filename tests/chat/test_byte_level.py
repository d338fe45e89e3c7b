import json
import re

import pytest
from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ktray.chat.byte_level import SPLITTINGS, describe
from ktray.chat.codec import load_codec
from ktray.weights.gguf_file import read_gguf_metadata
from tests.chat.files import BOS, byte_tokens, write_gguf
from tests.chat.texts import llama_cpp_encoder, mixed_texts, published_vectors


def test_deepseek_llm_gives_the_published_vectors_and_decodes_them(deepseek_gguf):
    codec = load_codec(deepseek_gguf)
    for text, expected in published_vectors("deepseek-llm"):
        tokens = codec.encode(text)
        assert tokens == [100000, *expected]
        assert "".join(map(codec.text_stream().push, tokens)) == text


@pytest.mark.parametrize(("folder", "name"), [("granite_folder", "refact"), ("smollm_folder", "smollm")])
def test_a_real_model_as_a_gguf_gives_the_tokens_of_its_own_tokenizer(request, tmp_path, folder, name):
    oracle = Tokenizer.from_file(str(request.getfixturevalue(folder) / "tokenizer.json"))
    ids, added = range(oracle.get_vocab_size()), oracle.get_added_tokens_decoder()
    path = write_gguf(
        tmp_path / "model.gguf",
        pre=name,
        tokens=[oracle.id_to_token(index) for index in ids],
        token_type=[TokenType.CONTROL if index in added else TokenType.NORMAL for index in ids],
        merges=[" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]],
    )
    codec = load_codec(path)
    for text in mixed_texts():
        marked = added[1].content + text + added[0].content
        tokens = codec.encode(marked)
        assert tokens == oracle.encode(marked).ids
        assert "".join(map(codec.text_stream().push, tokens)) == text


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("refact", ["WE", "'", "LL", " ", " 12345", " 中文x", ".", "y", "!", "\n", "\n", "z"]),
        ("qwen2", ["WE", "'LL", " ", " ", *"12345", " 中文x", ".y", "!\n\n", "z"]),
        ("deepseek-llm", ["WE", "'", "LL", "  ", *"12345", " ", "中文", "x", ".", "y", "!", "\n", "\n", "z"]),
        ("smollm", ["WE", "'", "LL", "  ", *"12345", " 中文x", ".", "y", "!", "\n", "\n", "z"]),
        ("glm4", ["WE", "'LL", " ", " ", "123", "45", " 中文x", ".y", "!\n\n", "z"]),
        ("kimi-k2", ["WE'LL", " ", " ", "123", "45", " ", "中文", "x", "Yz", ".y", "!\n\n", "/z"]),
        ("tekken", ["WE", "'LL", " ", " ", *"12345", " 中文x", "Yz", ".y", "!\n\n/", "z"]),
        ("deepseek-v3", ["WE", "'LL", "  ", "123", "45", " ", "中文", "x", ".y", "!\n\n", "z"]),
    ],
)
def test_each_family_cuts_text_in_its_own_places(name, parts):
    text = "".join(parts)
    tokenizer = Tokenizer.from_str(json.dumps(describe(byte_tokens(), [], SPLITTINGS[name])))
    cuts = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == parts


def test_qwen_composes_accents_first(tmp_path):
    assert load_codec(write_gguf(tmp_path / "model.gguf", pre="qwen2")).encode("e\u0301") == [*"é".encode()]


@pytest.mark.parametrize(("name", "tokens"), [("llama-bpe", [BOS, 257]), ("glm4", [257]), ("qwen2", [*b"ab"])])
def test_some_families_take_a_word_that_no_merge_makes_and_a_bos_unasked(tmp_path, name, tokens):
    kinds = [TokenType.NORMAL] * 256 + [TokenType.CONTROL, TokenType.NORMAL]
    path = write_gguf(tmp_path / "model.gguf", pre=name, tokens=[*byte_tokens(), "<s>", "ab"], token_type=kinds)
    assert load_codec(path).encode("ab") == tokens


@pytest.fixture(scope="module")
def supplied(deepseek_gguf):
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in read_gguf_metadata(deepseek_gguf).items()}
    return {"tokens": keys["tokens"], "token_type": keys["token_type"].tolist(), "merges": keys["merges"]}


@pytest.fixture(scope="module")
def uncut():
    """Trained on the test's texts without any splitting. A real vocabulary hides the cuts that it has no merge for."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=byte_tokens(), show_progress=False)
    tokenizer.train_from_iterator(mixed_texts(), trainer)
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    merges = [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL]
    return {"tokens": [*tokens, "<s>"], "token_type": kinds, "merges": merges, "bos_token_id": len(tokens)}


# What llama.cpp cuts otherwise than the family's own tokenizer, which is the one that ktray follows.
LLAMA_CPP_DEPARTS = {
    ("supplied", "deepseek-llm"): "\u3000",  # it takes the ideographic space for a space, not for punctuation
    ("uncut", "deepseek-llm"): "(?<=[0-9½])[0-9½\u3000]+|\u3000",  # and leaves numbers whole
    ("uncut", "kimi-k2"): "[A-ZП]|हिन्दी",  # it knows neither case nor combining marks
    ("uncut", "tekken"): "П",  # it knows case only in ASCII
    ("uncut", "pixtral"): "П",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vocabulary", "name"),
    [
        *(("supplied", name) for name in ("qwen2", "deepseek-llm", "deepseek-v3", "glm4", "kimi-k2")),
        *(("uncut", name) for name in SPLITTINGS if name != "refact"),  # see `SPLITTINGS` for how that one differs
    ],
)
def test_splitting_agrees_with_llama_cpp(request, tmp_path, vocabulary, name):
    path = write_gguf(tmp_path / "swapped.gguf", chat_template=None, pre=name, **request.getfixturevalue(vocabulary))
    codec, peer = load_codec(path), llama_cpp_encoder(path)
    for text in mixed_texts():
        text = re.sub(LLAMA_CPP_DEPARTS.get((vocabulary, name), ""), "", text)
        assert codec.encode(text) == peer(text), text
