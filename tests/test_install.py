"""Installs ktray into new venvs, which get the versions that a user would, and uses it with no checkout beside it.

CI runs those marked `install`. The others download CUDA's libraries, which take several GB.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.granite import GRANITE, granite_folder, granite_gguf
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent


def new_venv(folder, *requirements):
    """Returns its bin folder."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", *requirements], check=True, cwd=folder)
    return folder / "bin"


def check_serves(scripts, model):
    with Server(model, command=[scripts / "ktray"], cwd=scripts.parent) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        client = server.wait_until_ready().client
        answer = client.chat.completions.create(model="any", messages=question, temperature=0, max_tokens=12)
        (shard,) = server.processes("ShardActor")
        (extension,) = [each.path for each in shard.memory_maps() if "ktray/_native" in each.path]
    assert Path(extension).is_relative_to(scripts.parent)
    assert "Paris" in answer.choices[0].message.content


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built with this venv's tools, which reuse what they compiled for it."""
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", folder, ROOT]
    subprocess.run(command, check=True, env=os.environ | {"PATH": f"{TOOLS}{os.pathsep}{os.environ['PATH']}"})
    (path,) = folder.glob("*.whl")
    return path


@pytest.mark.install
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_every_extra_resolves(python):
    command = [TOOLS / "uv", "pip", "compile", "--all-extras", "--python", sys.executable, "--python-version", python]
    pins = subprocess.check_output([*command, "--quiet", "pyproject.toml"], cwd=ROOT, text=True)
    assert "flashinfer-python==" in pins


@pytest.mark.install
def test_the_wheel_carries_the_gpu_kernels(wheel):
    sources = [*ROOT.glob("kernels/gpu/*"), *ROOT.glob("kernels/*.h")]
    assert {f"ktray/{path.relative_to(ROOT)}" for path in sources} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.install
def test_the_wheel_with_no_extra_serves_granite(wheel, tmp_path):
    """Torch is held to the version at hand, since pip has that one cached."""
    import torch

    granite_folder()
    check_serves(new_venv(tmp_path / "venv", wheel, f"torch=={torch.__version__.partition('+')[0]}"), GRANITE)


def test_a_git_url_with_no_extra_serves_granite_from_the_hub_and_as_a_gguf(tmp_path):
    """This is the latest commit, without what is uncommitted."""
    scripts = new_venv(tmp_path / "venv", f"git+{ROOT.as_uri()}")
    for model in (GRANITE, granite_gguf("Q4_K_M")):
        check_serves(scripts, model)


def test_the_cuda_extra_compiles_every_kernel_with_no_toolkit(wheel, tmp_path):
    """With the CUDA build of the torch that `make serve` installs. Only FlashInfer's kernel needs g++ and nvcc."""
    scripts = new_venv(tmp_path / "venv", f"{wheel}[cuda]", "torch===2.13.0", "pytest", "pytest-timeout")
    bare = {"PATH": "/usr/bin:/bin", "HOME": str(tmp_path), "FLASHINFER_CUDA_ARCH_LIST": "9.0a"}
    compile_tests = tmp_path / "test_compile.py"
    compile_tests.write_bytes((ROOT / "tests/ops/test_cuda_compile.py").read_bytes())
    subprocess.run([scripts / "pytest", "-q", "-k", "sm_", compile_tests], check=True, cwd=tmp_path, env=bare)
    build = "from ktray.attention import flashinfer_build as b; print(b.load_mla().run, b.os.environ['CUDA_HOME'])"
    assert str(scripts.parent) in subprocess.check_output(
        [scripts / "python", "-c", build], cwd=tmp_path, env=bare, text=True
    )
