"""What the names of files say: which belong together, which are no model, and which quant each is."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

TOKENIZER_FILES = ("tokenizer.json", "tiktoken.model")

_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_DRAFTS = ("mtp", "dflash", "dspark", "eagle3")  # small models for speculation, which come beside the one they serve
_QUANT = re.compile(r"(?<![A-Z0-9])(?:UD[-_])?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})+|(?:BF|FP?)(?:16|32)|MXFP4\w*)(?![A-Z0-9])")


def holds_tokenizer(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in TOKENIZER_FILES)


def first_shard(path: Path) -> Path:
    match = _SHARD.fullmatch(path.name)
    return path.with_name(f"{match[1]}-00001-of-{match[3]}{match[4]}") if match else path


def gguf_shards(path: Path) -> list[Path]:
    """Every file of the set that `path` is one of, whether or not they exist."""
    match = _SHARD.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    return [path.with_name(f"{match[1]}-{i:05}-of-{match[3]}{match[4]}") for i in range(1, int(match[3]) + 1)]


def gguf_models(paths: Iterable[Path]) -> list[Path]:
    """The first shard of each model that `paths` hold any part of. They are relative to a folder or a repository."""
    return sorted({first_shard(path) for path in paths if _is_model(path)})


def set_name(path: Path) -> str:
    """The file's name, less the shard's number and the suffix."""
    match = _SHARD.fullmatch(path.name)
    return match[1] if match else path.stem


def quant_name(path: Path) -> str:
    """Such as Q4_K_M or UD-Q2_K_XL, from the file's name or else its folder's. Empty if neither has one."""
    found = _QUANT.findall(f"{path.parent.name}/{set_name(path)}".upper())
    return found[-1] if found else ""


def _is_model(path: Path) -> bool:
    name = path.name.lower()
    if not name.endswith(".gguf") or name.startswith((".", "imatrix")) or "mmproj" in name:
        return False
    # Only at the start of the name: "Model-MTP-Q4_K_M" is a whole model that has kept its prediction layers.
    if re.split("[-.]", name)[0] in _DRAFTS or path.parent.name.lower() in (*_DRAFTS, "mmproj"):
        return False
    # Models that were quantised with an importance matrix often say so, beside their quant.
    return "imatrix" not in name or "Q" in quant_name(Path(name))
