import json
import os
import subprocess
import sys

import pytest
import tokenizers

from ktray.chat.byte_level import SPLITTINGS
from ktray.chat.codec import load_codec
from ktray.errors import ModelError
from ktray.weights.gguf_file import read_gguf_metadata
from tests.chat.files import byte_tokenizer, write_folder, write_gguf
from tests.chat.test_tiktoken_file import BYTES, write_kimi_folder
from tests.chat.texts import mixed_texts


@pytest.mark.parametrize("form", ["folder", "gguf"])
def test_a_library_that_lacks_a_function_is_not_blamed_on_the_file(tmp_path, monkeypatch, form):
    path = write_folder(tmp_path) if form == "folder" else write_gguf(tmp_path / "model.gguf")
    monkeypatch.setattr(tokenizers, "Tokenizer", object)
    with pytest.raises(AttributeError):
        load_codec(path)


def test_a_tokenizer_that_the_library_rejects_is_refused_with_the_version(tmp_path):
    description = json.loads(byte_tokenizer().to_str()) | {"pre_tokenizer": {"type": "Unheard"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(ModelError, match=rf"tokenizer\.json; tokenizers {tokenizers.__version__} says"):
        load_codec(tmp_path)


# Prints all that ktray takes from the library, for the models that are named on the command line.
SURVEY = """
import json, pathlib, sys, tokenizers
from ktray.chat.codec import load_codec
from ktray.chat.errors import TextError
from ktray.chat.grammar_tokenizer import grammar_tokenizer

texts, models = json.load(sys.stdin), {}
for path in sys.argv[1:]:
    codec = load_codec(pathlib.Path(path))
    controls = [codec.spelling(token).decode() for token in sorted(codec.vocabulary.control_tokens)]
    for_grammars = grammar_tokenizer(codec.vocabulary, codec.end_tokens)
    models[path] = {
        "controls": controls,
        "ends": sorted(codec.end_tokens),
        "pieces": b"|".join(codec.vocabulary.pieces).hex(),
        "prompts": [codec.encode(text + controls[-1] + text) for text in texts],
        "forced": [for_grammars.tokenize_str(text) for text in texts],
    }
try:
    long_run = len(codec.encode(" " * 1_100_000 + "a")) > 0
except TextError:
    long_run = "refused"
json.dump({"version": tokenizers.__version__, "models": models, "long_run": long_run}, sys.stdout)
"""


@pytest.mark.slow
def test_version_1_gives_the_tokens_of_version_0(tmp_path, granite_folder, smollm_folder, llama_gguf, deepseek_gguf):
    """transformers holds the tests' own environment at version 0, so version 1 is installed beside it."""
    library = tmp_path / "library"
    subprocess.check_call([sys.executable, "-m", "pip", "install", "--no-deps", "--target", library, "tokenizers==1.*"])
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in read_gguf_metadata(deepseek_gguf).items()}
    vocabulary = {"tokens": keys["tokens"], "token_type": keys["token_type"].tolist(), "merges": keys["merges"]}
    one_name_each = {splitting: name for name, splitting in SPLITTINGS.items()}.values()
    paths = [granite_folder, smollm_folder, llama_gguf, write_kimi_folder(tmp_path, [*BYTES, b"ll", b"He"])]
    paths += [write_gguf(tmp_path / f"{name}.gguf", pre=name, **vocabulary) for name in one_name_each]

    def survey(**environment):
        command, texts = [sys.executable, "-c", SURVEY, *paths], json.dumps(mixed_texts())
        return json.loads(subprocess.check_output(command, input=texts, text=True, env=os.environ | environment))

    old, new = survey(), survey(PYTHONPATH=str(library))
    assert (old["version"][0], new["version"][0]) == ("0", "1")
    for path in map(str, paths):
        assert new["models"][path] == old["models"][path], path
    assert new["long_run"] in (True, "refused")
