import random

import pytest
from transformers import LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from ktray.chat.codec import ChatPrompt, load_codec
from ktray.chat.conversation import Content
from ktray.weights.gguf_file import read_gguf_metadata
from tests.chat.files import write_gguf
from tests.chat.texts import llama_cpp_encoder, mixed_texts, published_vectors

BOS, EOS, HELLO, WORLD = 1, 2, 15043, 3186


@pytest.fixture(scope="module")
def metadata(llama_gguf):
    return {key.removeprefix("tokenizer.ggml."): value for key, value in read_gguf_metadata(llama_gguf).items()}


@pytest.fixture(scope="module")
def oracle(metadata):
    """Llama 2's tokenizer, as transformers builds it."""
    ids = {token: index for index, token in enumerate(metadata["tokens"])}
    merges = generate_merges(ids, dict(zip(metadata["tokens"], metadata["scores"].tolist(), strict=True)))
    return LlamaTokenizer(vocab=ids, merges=merges, add_bos_token=True)


@pytest.fixture(scope="module")
def gguf_codec(llama_gguf):
    return load_codec(llama_gguf)


@pytest.fixture(scope="module")
def folder_codec(oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    oracle.save_pretrained(folder)
    return load_codec(folder)


@pytest.fixture(params=["gguf_codec", "folder_codec"])
def codec(request):
    return request.getfixturevalue(request.param)


def decode(stream, tokens):
    return "".join(map(stream.push, tokens)) + stream.finish()


def test_a_gguf_gives_the_published_vectors_and_decodes_them(gguf_codec):
    for text, tokens in published_vectors("llama-spm"):
        assert gguf_codec.encode(text) == [BOS, *tokens]
        assert decode(gguf_codec.text_stream(), [BOS, *tokens]) == text


def test_a_folder_gives_the_tokens_of_transformers(folder_codec, oracle):
    for text in mixed_texts():
        assert folder_codec.encode(text) == oracle.encode(text)


def test_streaming_gives_the_text_of_transformers(codec, oracle):
    draw = random.Random(0)
    words = [[*draw.choices(range(259, 32000), k=3), BOS, *draw.choices(range(259, 32000), k=3)] for _ in range(300)]
    for tokens in [*words, *map(oracle.encode, mixed_texts())]:
        assert decode(codec.text_stream(), tokens) == oracle.decode(tokens, skip_special_tokens=True)


def test_a_character_in_byte_tokens_is_released_with_its_last_byte(codec):
    assert [*map(codec.text_stream().push, codec.encode("🚀"))] == ["", "", "", "", "", "🚀"]


def test_the_first_space_is_kept_only_where_a_text_goes_on(codec):
    assert decode(codec.text_stream(prompt=[BOS, HELLO]), [WORLD]) == " world"
    assert decode(codec.text_stream(prompt=[BOS]), [HELLO, WORLD]) == "Hello world"
    assert codec.chat_stream(ChatPrompt([BOS, HELLO])).push(HELLO) == [Content("Hello")]
    assert codec.chat_stream(ChatPrompt([BOS, HELLO], start="content")).push(WORLD) == [Content(" world")]


def test_there_is_exactly_one_bos(codec):
    assert codec.encode("Hello").count(BOS) == codec.encode("<s>Hello").count(BOS) == 1
    assert codec.end_tokens == {EOS}


def write_variant(path, metadata, **keys):
    """Without the keys for which SentencePiece has defaults."""
    arrays = {key: metadata[key].tolist() for key in ("scores", "token_type")}
    absent = dict.fromkeys(("pre", "bos_token_id", "eos_token_id"))
    return write_gguf(path, model="llama", tokens=metadata["tokens"], **arrays, **absent, **keys)


def test_an_old_gguf_gets_the_usual_bos_and_eos(metadata, tmp_path):
    codec = load_codec(write_variant(tmp_path / "old.gguf", metadata))
    assert (codec.encode("Hello"), codec.end_tokens) == ([BOS, HELLO], {EOS})


def test_a_gguf_may_turn_the_leading_space_off(metadata, tmp_path):
    codec = load_codec(write_variant(tmp_path / "model.gguf", metadata, add_space_prefix=False))
    assert codec.encode(" Hello") == [BOS, HELLO]
    assert decode(codec.text_stream(), [HELLO]) == " Hello"


@pytest.mark.slow
def test_a_gguf_agrees_with_llama_cpp(llama_gguf, gguf_codec):
    peer = llama_cpp_encoder(llama_gguf)
    for text in [*mixed_texts(), *(f"a{mark * count}b" for mark in " -=.*a" for count in range(70))]:
        marked = f"{text}</s>{text}"
        assert gguf_codec.encode(marked) == peer(marked), marked
