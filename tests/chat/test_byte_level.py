import json
import lzma
import random

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from ktray.chat.byte_level import SPLITTINGS, build_tokenizer
from ktray.chat.codec import load_codec
from ktray.weights.gguf_file import read_gguf_metadata
from tests.chat.files import byte_tokens, shared_file, write_gguf

FRAGMENTS = [
    *[
        "Hello",
        " world",
        "It's",
        "WE'LL",
        "naïve",
        "Привет",
        "ελληνικά",
        "ქართული",
        "हिन्दी",
        "def f(x):",
        ".foo",
    ],
    *[
        "中文字",
        "ひらがな",
        "カナ",
        "한국어",
        "。",
        "\uff01",
        "🚀",
        "👩\u200d💻",
        "7",
        "2024",
        "3.14159",
        "½",
        "==",
    ],
    *[" ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "-->", "_", "@", "$", '"'],
]


def mixed_texts():
    draw = random.Random(0)
    return ["".join(draw.choices(FRAGMENTS, k=12)) for _ in range(300)]


@pytest.fixture(scope="module")
def deepseek_gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek") / "vocabulary.gguf"
    path.write_bytes(lzma.decompress(shared_file("tokenizers/deepseek-llm.gguf.xz").read_bytes()))
    return path


def test_deepseek_llm_gives_the_published_vectors_and_decodes_them(deepseek_gguf):
    codec = load_codec(deepseek_gguf)
    texts = shared_file("tokenizers/deepseek-llm.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = shared_file("tokenizers/deepseek-llm.out").read_text().splitlines()
    for text, line in zip(texts[:-1], lines, strict=True):
        tokens = codec.encode(text)
        assert tokens == [100000, *map(int, line.split())]
        assert "".join(map(codec.text_stream().push, tokens)) == text


def test_granite_as_a_gguf_gives_the_tokens_of_its_own_tokenizer(granite_folder, tmp_path):
    oracle = Tokenizer.from_file(str(granite_folder / "tokenizer.json"))
    ids, added = range(oracle.get_vocab_size()), oracle.get_added_tokens_decoder()
    path = write_gguf(
        tmp_path / "granite.gguf",
        tokens=[oracle.id_to_token(index) for index in ids],
        token_type=[TokenType.CONTROL if index in added else TokenType.NORMAL for index in ids],
        merges=[" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]],
    )
    codec = load_codec(path)
    for text in mixed_texts():
        marked = f"<|start_of_role|>{text}<|end_of_text|>"
        tokens = codec.encode(marked)
        assert tokens == oracle.encode(marked).ids
        assert "".join(map(codec.text_stream().push, tokens)) == text


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("refact", ["WE", "'", "LL", " ", " 12345", " 中文x", ".", "y", "!", "\n", "\n", "z"]),
        ("qwen2", ["WE", "'LL", " ", " ", *"12345", " 中文x", ".y", "!\n\n", "z"]),
        ("deepseek-llm", ["WE", "'", "LL", "  ", *"12345", " ", "中文", "x", ".", "y", "!", "\n", "\n", "z"]),
        ("deepseek-v3", ["WE", "'LL", "  ", "123", "45", " ", "中文", "x", ".y", "!\n\n", "z"]),
    ],
)
def test_each_family_cuts_text_in_its_own_places(name, parts):
    text = "".join(parts)
    cuts = build_tokenizer(byte_tokens(), [], SPLITTINGS[name]).pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == parts


def test_qwen_composes_accents_first():
    assert build_tokenizer(byte_tokens(), [], SPLITTINGS["qwen2"]).encode("e\u0301").ids == [*"é".encode()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "deepseek-llm", "deepseek-v3"])
def test_splitting_agrees_with_llama_cpp(deepseek_gguf, tmp_path, name):
    llama_cpp = pytest.importorskip("llama_cpp")
    metadata = read_gguf_metadata(deepseek_gguf)
    path = write_gguf(
        tmp_path / "swapped.gguf",
        chat_template=None,
        pre=name,
        tokens=metadata["tokenizer.ggml.tokens"],
        token_type=metadata["tokenizer.ggml.token_type"].tolist(),
        merges=metadata["tokenizer.ggml.merges"],
    )
    codec, peer = load_codec(path), llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in mixed_texts():
        if name == "deepseek-llm" and "\u3000" in text:
            continue  # the rule counts the ideographic space as punctuation, and llama.cpp does not
        assert codec.encode(text) == peer.tokenize(text.encode(), add_bos=False, special=True), text
