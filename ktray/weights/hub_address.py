"""The ways to name a model on the Hugging Face hub: its id, or the address of one of its pages or files."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, unquote

from ktray.errors import ModelError
from ktray.settings import HUB_HOST, HUB_ID

_PAGE = re.compile(r"([^/:]+/[^/:]+)/(?:tree|blob|resolve|raw)/(refs/pr/\d+|[^/]+)(?:/(.+))?")


@dataclass(frozen=True)
class HubAddress:
    repository: str
    quant: str = ""
    revision: str = "main"
    path: Path = Path()  # of a file or a folder in the repository


def is_hub_address(text: str) -> bool:
    return bool(HUB_HOST.match(text) or HUB_ID.fullmatch(text))


def parse_hub_address(text: str) -> HubAddress:
    """`org/name` or `org/name:QUANT`, perhaps after `hf.co/`, or a URL as a browser shows it."""
    name, query = text, ""
    if host := HUB_HOST.match(text):
        name, _, query = text[host.end() :].partition("#")[0].partition("?")
        name = name.strip("/")
        page = _PAGE.fullmatch(name)
        # A file's preview opens over the page that it was chosen on, and shows only in the query.
        previewed = parse_qs(query).get("show_file_info", [""])[0]
        if (page or previewed) and HUB_ID.fullmatch(repository := page[1] if page else name):
            revision, path = (unquote(page[2]), unquote(page[3] or "")) if page else ("main", "")
            return HubAddress(repository, revision=revision, path=Path(previewed or path))
    if not HUB_ID.fullmatch(name):
        raise ModelError(
            f"{text} is not the address of a model; give org/name, org/name:QUANT, or the URL of a model's page, "
            "folder or file"
        )
    repository, _, quant = name.partition(":")
    return HubAddress(repository, quant)
