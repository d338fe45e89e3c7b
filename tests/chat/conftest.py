from pathlib import Path

import pytest
from huggingface_hub import snapshot_download


@pytest.fixture(scope="session")
def granite_folder():
    """Real Granite's tokenizer and configs."""
    name, patterns = "ibm-granite/granite-3.1-1b-a400m-instruct", ["*.json", "merges.txt"]
    for local_files_only in (True, False):
        try:
            folder = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=local_files_only))
        except OSError:
            continue
        if (folder / "tokenizer.json").exists():
            return folder
    pytest.skip(f"needs {name}, which is neither cached nor reachable")
