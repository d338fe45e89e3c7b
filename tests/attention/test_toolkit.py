"""The choice of an nvcc, among scripts that stand in for broken and working ones."""

import pytest

from ktray.attention import toolkit
from ktray.attention.toolkit import BuildError, working_nvcc

TOO_OLD = "nvcc fatal   : Unsupported gpu architecture 'compute_90a'"
NEW_GLIBC = "/usr/include/bits/mathcalls.h(206): error: exception specification is incompatible"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Takes the complaints of the wheel's compiler, CUDA_HOME's and PATH's, or None for one that works."""

    def install(*complaints):
        paths = [tmp_path / name / "bin/nvcc" for name in ("wheel", "home", "path")]
        for path, complaint in zip(paths, complaints, strict=True):
            path.parent.mkdir(parents=True)
            failing = f'echo "In file included from trial.cu" >&2; echo "{complaint}" >&2; exit 1'
            path.write_text(f"#!/bin/sh\n{failing if complaint else ''}\n")
            path.chmod(0o755)
        monkeypatch.setattr(toolkit, "wheel_nvcc", lambda: paths[0])
        monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("CUDA_PATH", raising=False)
        monkeypatch.setenv("PATH", str(paths[2].parent))
        return paths

    return install


@pytest.mark.parametrize(
    ("complaints", "chosen"),
    [((None, TOO_OLD, TOO_OLD), 0), ((NEW_GLIBC, None, None), 1), ((NEW_GLIBC, TOO_OLD, None), 2)],
)
def test_the_first_compiler_that_works_is_taken(install, complaints, chosen):
    paths = install(*complaints)
    assert working_nvcc() == paths[chosen]


def test_when_none_works_the_error_quotes_each(install):
    paths = install(NEW_GLIBC, TOO_OLD, TOO_OLD)  # and one in /usr/local/cuda finds no g++ on this PATH
    with pytest.raises(BuildError) as raised:
        working_nvcc()
    assert f"{paths[0]} does not work here ({NEW_GLIBC})" in str(raised.value)
    assert f"{paths[2]} does not work here ({TOO_OLD})" in str(raised.value)
