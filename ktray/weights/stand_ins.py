"""Files with the true header and length of a hub's files and a hole for the rest: all that a plan looks at."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ktray.weights.gguf_file import holds_gguf_header
from ktray.weights.hub_address import HubAddress
from ktray.weights.safetensors_file import holds_safetensors_header

_PIECE_BYTES = 256 << 10


def fetch_stand_ins(address: HubAddress, files: Iterable[Path], folder: Path) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: _fetch(address, file, folder / file), files))


def _fetch(address: HubAddress, file: Path, path: Path) -> None:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    holds_header = holds_safetensors_header if file.suffix == ".safetensors" else holds_gguf_header
    url = hf_hub_url(address.repository, str(file), revision=address.revision)
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    path.parent.mkdir(parents=True, exist_ok=True)
    with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        hf_raise_for_status(response)
        with path.open("wb", buffering=0) as out:
            checked = 0
            for piece in response.iter_bytes(_PIECE_BYTES):
                out.write(piece)
                # Only parsing tells where a GGUF's header ends, so that is tried at each doubling.
                if out.tell() >= 2 * checked:
                    checked = out.tell()
                    if holds_header(path):
                        os.truncate(path, int(response.headers["Content-Length"]))
                        return
