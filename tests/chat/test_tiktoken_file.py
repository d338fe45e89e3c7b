import base64
import json

import pytest
from gguf import TokenType

from ktray.chat.byte_level import spelt_bytes
from ktray.chat.codec import load_codec
from ktray.errors import ModelError
from ktray.weights.gguf_file import read_gguf_metadata
from tests.chat.files import byte_tokens, encode_chat, write_gguf
from tests.chat.texts import mixed_texts

BYTES = [bytes([byte]) for byte in range(256)]


def write_kimi_folder(folder, ranked, **config):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(ranked))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text(f"open({str(folder / 'executed')!r}, 'w')")
    added = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 5: ("<|tool_call_begin|>", False)}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {len(ranked) + at: {"content": t, "special": s} for at, (t, s) in added.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[0].content }}<|tool_call_begin|><|im_end|>",
    } | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_added_tokens_keep_their_ids_across_gaps_and_no_code_runs(tmp_path):
    codec = load_codec(write_kimi_folder(tmp_path, [*BYTES, b"bc", b"ab"]))
    tokens = encode_chat(codec, [{"role": "user", "content": "abc é"}])
    assert tokens == [*b"a", 256, *" é".encode(), 263, 260]
    assert "".join(map(codec.text_stream().push, [261, *tokens])) == "abc é<|tool_call_begin|>"
    assert codec.end_tokens == {259, 260}
    assert not (tmp_path / "executed").exists()


def test_a_kimi_gguf_may_leave_its_merges_out(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", pre="kimi-k2", tokens=[*byte_tokens(), "bc", "ab"], token_type=None)
    assert load_codec(path).encode("abc") == [*b"a", 256]


@pytest.mark.slow
def test_ranks_give_the_tokens_that_the_trained_merges_do(deepseek_gguf, tmp_path):
    metadata = read_gguf_metadata(deepseek_gguf)
    tokens, merges = metadata["tokenizer.ggml.tokens"][:100_000], metadata["tokenizer.ggml.merges"]
    kinds = [TokenType.NORMAL] * len(tokens)
    merged = load_codec(write_gguf(tmp_path / "m.gguf", pre="kimi-k2", tokens=tokens, merges=merges, token_type=kinds))
    ranked = load_codec(write_kimi_folder(tmp_path, [*map(spelt_bytes, tokens)]))
    for text in mixed_texts():
        assert ranked.encode(text) == merged.encode(text), text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("AA== 0\nAQ", "'AQ' is not a token with rank 1"),
        ("AA== 5\n", "rank 0"),
        ("", "truncated"),
    ],
)
def test_a_damaged_ranks_file_is_refused(tmp_path, content, cause):
    (write_kimi_folder(tmp_path, BYTES) / "tiktoken.model").write_text(content)
    with pytest.raises(ModelError, match=rf"tiktoken\.model .*{cause}"):
        load_codec(tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"tokenizer_class": "QWenTokenizer"}, "'QWenTokenizer'.*--tokenizer"),
        ({"added_tokens_decoder": {"5": {"content": "a"}}}, "added token 5"),
        ({"added_tokens_decoder": {"9999999999": {"content": "a"}}}, "added token 9999999999"),
    ],
)
def test_a_config_that_does_not_fit_the_ranks_is_refused(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        load_codec(write_kimi_folder(tmp_path, BYTES, **config))
