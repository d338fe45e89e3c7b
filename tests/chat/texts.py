"""Texts to tokenise, and llama.cpp's tokens for them."""

import random

import pytest

from tests.chat.files import shared_file

_FRAGMENTS = [
    *["Hello", " world", "It's", "WE'LL", "naïve", "Привет", "ελληνικά", "ქართული", "हिन्दी"],
    *["中文字", "ひらがな", "カナ", "한국어", "。", "\uff01", "🚀", "👩\u200d💻"],
    *["7", "2024", "3.14159", "½", "1234567"],
    *["def f(x):", ".foo", "==", "-->", "_", "@", "$", '"', "camelCase", "HTTPServer", "a/b", ";\n//"],
    *[" ", "  ", "     ", " " * 19, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"],
]


def mixed_texts():
    draw = random.Random(0)
    return ["".join(draw.choices(_FRAGMENTS, k=12)) for _ in range(300)]


def published_vectors(name):
    """Pairs of a text and its tokens, without a BOS."""
    texts = shared_file(f"tokenizers/{name}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = shared_file(f"tokenizers/{name}.out").read_text().splitlines()
    return [(text, [*map(int, line.split())]) for text, line in zip(texts[:-1], lines, strict=True)]


def llama_cpp_encoder(path):
    peer = pytest.importorskip("llama_cpp").Llama(str(path), vocab_only=True, verbose=False)
    return lambda text: peer.tokenize(text.encode(), add_bos=True, special=True)
