import lzma
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.chat.files import shared_file


def _text_files(name):
    """A real model's tokenizer and configs."""
    patterns = ["*.json", "merges.txt"]
    for local_files_only in (True, False):
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=local_files_only))
        except OSError:
            continue
        if (folder / "tokenizer.json").exists():
            return folder
    pytest.skip(f"needs {name}, which is neither cached nor reachable")


def _vocabulary_gguf(tmp_path_factory, name):
    path = tmp_path_factory.mktemp(name) / "vocabulary.gguf"
    path.write_bytes(lzma.decompress(shared_file(f"tokenizers/{name}.gguf.xz").read_bytes()))
    return path


@pytest.fixture(scope="session")
def granite_folder():
    return _text_files("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def smollm_folder():
    return _text_files("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def deepseek_gguf(tmp_path_factory):
    return _vocabulary_gguf(tmp_path_factory, "deepseek-llm")


@pytest.fixture(scope="session")
def llama_gguf(tmp_path_factory):
    return _vocabulary_gguf(tmp_path_factory, "llama-spm")
