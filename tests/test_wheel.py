"""What is installed works with no checkout beside it."""

import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.granite import GRANITE, granite_folder
from tests.support.server import Server

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_serves_granite_and_carries_the_gpu_kernels(tmp_path):
    granite_folder()
    pip = [sys.executable, "-m", "pip"]
    build = ["wheel", "--no-deps", f"--config-settings=build-dir={tmp_path / 'build'}", "--wheel-dir", tmp_path, ROOT]
    subprocess.run([*pip, *build], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    sources = [*ROOT.glob("kernels/gpu/*"), *ROOT.glob("kernels/*.h")]
    assert {f"ktray/{path.relative_to(ROOT)}" for path in sources} <= set(zipfile.ZipFile(wheel).namelist())

    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wheel], check=True)
    # This lends the dependencies but not the checkout, since .pth files in a folder named by one are not read.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    with Server(GRANITE, command=[tmp_path / "venv/bin/ktray"], cwd=tmp_path) as server:
        client = server.wait_until_ready().client
        answer = client.completions.create(model=GRANITE, prompt="The capital of France is", temperature=0)
        (shard,) = server.processes("ShardActor")
        assert [m for m in shard.memory_maps() if m.path.startswith(str(site / "ktray/_native"))]
    assert "Paris" in answer.choices[0].text
