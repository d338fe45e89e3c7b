"""Downloads, by the real client from a hub on loopback. It reads HF_ENDPOINT on import, so it gets a process."""

import json
import multiprocessing
import os
import threading
import uuid
from concurrent.futures import ProcessPoolExecutor
from unittest import mock
from urllib.parse import quote

import numpy as np
import pytest

from ktray.errors import ModelError
from ktray.weights.checkpoint import open_checkpoint
from ktray.weights.locate import locate_model
from tests.weights.files import numbered_tensors, write_folder, write_gguf
from tests.weights.hub_mock import Hub
from tests.weights.outline import outline

Q4 = [f"Q4_K_M/m-Q4_K_M-0000{i}-of-00002.gguf" for i in (1, 2)]
OTHERS = ["m-UD-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-Q8_0.gguf", "m-big-Q8_0.gguf", "m [1]-F16.gguf", "mmproj-F16.gguf"]
SITE = "https://huggingface.co/"
TEXT = ["chat_template.jinja", "config.json", "model.safetensors.index.json", "tiktoken.model", "tokenizer_config.json"]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    with Hub() as hub, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        threading.Thread(target=hub.serve_forever, args=(0.05,), daemon=True).start()
        own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path_factory.mktemp("hub")), "no_proxy": "*"}
        with mock.patch.dict(os.environ, inherited | own | {"HF_HUB_DISABLE_TELEMETRY": "1"}, clear=True):
            assert process.submit(os.getenv, "HF_ENDPOINT").result() == hub.url
        yield hub, process
        hub.shutdown()


class Repository:
    def __init__(self, client, folder, extra):
        self.hub, self._process = client
        self.name = f"org/m{uuid.uuid4().hex}"
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")}
        self.files |= {name: name.encode() for name in extra}
        self.hub.repositories[self.name] = self.files

    def locate(self, suffix="", weights=True, host=""):
        self.hub.requests.clear()
        self.hub.downloads.clear()
        return self._process.submit(locate_model, host + self.name + suffix, weights).result()

    def outline(self, suffix="", host=""):
        return self._process.submit(outline, host + self.name + suffix).result()

    @property
    def downloaded(self):
        return sorted(self.hub.downloads)


@pytest.fixture
def ggufs(client, tmp_path):
    write_gguf(tmp_path / "Q4_K_M/m-Q4_K_M.gguf", split_max_tensors=3)
    return Repository(
        client, tmp_path, [*OTHERS, "mtp-m-Q4_K_M.gguf", "imatrix_unsloth.gguf", "config.json", "README.md"]
    )


@pytest.fixture
def safetensors(client, tmp_path):
    extra = [
        "chat_template.jinja",
        "tiktoken.model",
        "tokenizer_config.json",
        "modeling.py",
        "consolidated.safetensors",
    ]
    return Repository(client, write_folder(tmp_path, numbered_tensors()), extra)


def test_a_quant_is_downloaded_alone_and_once(ggufs):
    path = ggufs.locate(":q4_k_m")
    assert ggufs.downloaded == Q4
    assert len(open_checkpoint(path).tensors) == 6
    assert ggufs.locate(":Q4_K_M") == ggufs.locate(":Q4_K_M", weights=False) == path
    assert not ggufs.hub.requests


def test_a_partly_cached_set_is_completed(ggufs):
    path = ggufs.locate(":Q4_K_M", weights=False)
    assert ggufs.downloaded == Q4[:1]
    assert ggufs.locate(":Q4_K_M") == path
    assert ggufs.downloaded == Q4[1:]


@pytest.mark.parametrize(
    ("quant", "file"),
    [("ud-q4_k_m", "m-UD-Q4_K_M.gguf"), ("F16", "m [1]-F16.gguf"), ("m-Q8_0", "m-Q8_0.gguf"), (OTHERS[3], OTHERS[3])],
)
def test_a_cached_neighbour_is_not_taken_for_a_quant(ggufs, quant, file):
    assert ggufs.locate(f":{quant}").name == file
    assert ggufs.downloaded == [file]
    assert ggufs.locate(":Q4_K_M").match(Q4[0])


def test_a_quant_stays_cached_when_its_repository_changes(ggufs):
    path = ggufs.locate(":Q4_K_M")
    ggufs.files["README.md"] = b"new"
    ggufs.locate(":Q4_K_S")
    assert ggufs.locate(":Q4_K_M") == path
    assert not ggufs.hub.requests


@pytest.mark.parametrize(
    ("suffix", "cause"),
    [
        (":Q4_K", "has no quant Q4_K; .* one of F16, Q4_K_M, Q4_K_S, UD-Q4_K_M, m-Q8_0, m-big-Q8_0$"),
        (":Q8_0", "has 2 models that are Q8_0; .* one of m-Q8_0, m-big-Q8_0$"),
        ("", "holds GGUF files; write org/.*:QUANT with one of F16, Q4_K_M"),
        ("-absent:Q8_0", "is not a local path, and cannot be downloaded: the hub has no such repository"),
    ],
)
def test_a_name_that_selects_no_single_model(ggufs, suffix, cause):
    with pytest.raises(ModelError, match=cause):
        ggufs.locate(suffix)
    assert not ggufs.downloaded


def test_a_folder_is_downloaded_without_code_and_its_weights_only_when_wanted(safetensors):
    folder = safetensors.locate(weights=False)
    assert safetensors.downloaded == TEXT
    assert safetensors.locate(weights=False) == folder
    assert not safetensors.hub.requests
    assert safetensors.locate() == folder
    assert safetensors.downloaded == [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
    assert len(open_checkpoint(safetensors.locate()).tensors) == 6
    assert not safetensors.hub.requests


def test_a_repository_without_weights_serves_for_its_tokenizer(client, tmp_path):
    repository = Repository(client, tmp_path, ["tokenizer.json", "tokenizer_config.json"])
    with pytest.raises(ModelError, match="has no safetensors or GGUF model"):
        repository.locate()
    assert (repository.locate(weights=False) / "tokenizer.json").exists()
    repository.locate(weights=False)
    assert not repository.hub.requests


def test_an_unreadable_quantisation_is_refused_before_its_weights_are_fetched(safetensors):
    safetensors.files["config.json"] = json.dumps({"quantization_config": {"quant_method": "awq"}}).encode()
    with pytest.raises(ModelError, match="quant_method 'awq'"):
        safetensors.locate()
    assert safetensors.downloaded == TEXT


@pytest.mark.parametrize("suffix", ["", ":F32"])
def test_a_plan_fetches_headers_and_leaves_the_weights(client, tmp_path, suffix):
    tensors = {name: np.ones((1024, 1024), np.float32) for name in "ab"}
    if suffix:
        write_gguf(tmp_path / "F32/m.gguf", tensors, tokens=["x" * 50] * 12000, split_max_tensors=1)
    else:
        write_folder(tmp_path, tensors | numbered_tensors(1))
    repository = Repository(client, tmp_path, [])
    path, found = repository.outline(suffix)
    assert found["a"] == found["b"] == ((1024, 1024), 0.0)
    assert not path.exists()
    whole = repository.locate(suffix)
    path, found = repository.outline(suffix)
    assert (path, found["a"]) == (whole, ((1024, 1024), 1.0))


@pytest.mark.parametrize(
    ("host", "suffix"),
    [
        ("hf.co/", ":Q4_K_M"),
        ("https://www.huggingface.co/", ":q4_k_m"),
        (SITE, "/tree/main/Q4_K_M/"),
        (SITE, f"/blob/main/{Q4[1]}"),
        (SITE, f"/resolve/main/{Q4[0]}?download=true"),
        (SITE, f"?show_file_info={quote(Q4[0], safe='')}"),
    ],
)
def test_an_address_selects_a_gguf_as_its_id_does(ggufs, host, suffix):
    path = ggufs.locate(suffix, host=host)
    assert ggufs.downloaded == Q4
    assert ggufs.locate(suffix, host=host) == path
    assert not ggufs.hub.requests
    assert ggufs.locate(":Q4_K_M") == path


def test_a_files_address_may_be_percent_encoded(ggufs):
    assert ggufs.locate("/blob/main/m%20%5B1%5D-F16.gguf", host=SITE).name == "m [1]-F16.gguf"


def test_an_address_selects_safetensors_as_their_id_does(safetensors):
    folder = safetensors.locate(host="hf.co/")
    for suffix in ("/", "#usage", "/tree/main", "/blob/main/config.json", "/resolve/main/model-00002.safetensors"):
        assert safetensors.locate(suffix, host=SITE) == folder
    assert safetensors.locate() == folder


@pytest.mark.parametrize(("branch", "spelt"), [("v2", "v2"), ("refs/pr/7", "refs%2Fpr%2F7")])
@pytest.mark.parametrize("file", ["", "/m-F32.gguf"])
def test_an_address_on_another_branch_gets_that_branch_and_leaves_main_alone(client, tmp_path, branch, spelt, file):
    def repository_with(name):
        folder, tensors = tmp_path / name, {name: np.ones((2, 32), np.float32)}
        if file:
            write_gguf(folder / file[1:], tensors)
        else:
            write_folder(folder, tensors, shards=1)
        return Repository(client, folder, ["tokenizer.json", "m-Q8_0.gguf"])

    repository = repository_with("old")
    repository.hub.branches[repository.name] = {branch: repository_with("new").files}
    repository.locate(":Q8_0")
    other = f"/blob/{spelt}{file}"
    assert [*repository.outline(other, SITE)[1]] == ["new"]
    assert [*open_checkpoint(repository.locate(other, host=SITE)).tensors] == ["new"]
    assert [*open_checkpoint(repository.locate(f"/blob/main{file}", host=SITE)).tensors] == ["old"]
    assert [*open_checkpoint(repository.locate(other, host=SITE)).tensors] == ["new"]
    assert not repository.hub.requests


@pytest.mark.parametrize(
    ("host", "suffix", "cause"),
    [
        (SITE, "/tree/main", "holds GGUF files; write org/.*:QUANT with one of F16, Q4_K_M"),
        (SITE, "/tree/main/Q5_K_M", "has no model at Q5_K_M; write org/.*:QUANT with one of F16, Q4_K_M"),
        (SITE, "/blob/main/mmproj-F16.gguf", "has no model at mmproj-F16.gguf"),
        (SITE, "/tree/absent/Q4_K_M", "it has no branch, tag or commit 'absent'"),
        (SITE, "/discussions/3", "is not the address of a model"),
        (f"{SITE}datasets/", "", "is not the address of a model"),
        ("https://models.example/", "", "is not on huggingface.co; download the model"),
    ],
)
def test_an_address_that_selects_no_single_model(ggufs, host, suffix, cause):
    with pytest.raises(ModelError, match=cause):
        ggufs.locate(suffix, host=host)
    assert not ggufs.downloaded
