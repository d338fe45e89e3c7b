"""Time to the first token of one long prompt: cold, and from each tier of the prefix cache. Prints a Markdown table.

python -m benchmarks.prefix_tiers ibm-granite/granite-3.1-1b-a400m-instruct

Other options go to `ktray serve`. The prompt is from Python's language reference, and its answer is greedy.
"""

import argparse
import json
import os
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ktray.cli.spawn import spawned_server

_ANSWER_TOKENS = 32
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Run:
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    pages_from_ram: int
    pages_from_disk: int
    answer: list[int]


def ask(url: str, prompt: str, salt: str = "") -> Run:
    body = {
        "prompt": prompt,
        "max_tokens": _ANSWER_TOKENS,
        "temperature": 0,
        "cache_salt": salt,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    before, started = _cache_at_rest(url), time.perf_counter()
    with _DIRECT.open(f"{url}/v1/completions", json.dumps(body).encode()) as response:
        events = (json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {"))
        first = next(event for event in events if event["choices"][0]["token_ids"])
        seconds = time.perf_counter() - started
        *chunks, last = first, *events
    after = _cache_at_rest(url)
    return Run(
        seconds,
        last["usage"]["prompt_tokens"],
        last["usage"]["prompt_tokens_details"]["cached_tokens"],
        after["loaded"] - before["loaded"],
        after["read"] - before["read"],
        [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]],
    )


def _cache_at_rest(url: str) -> dict[str, Any]:
    while True:
        with _DIRECT.open(f"{url}/stats") as response:
            stats = json.load(response)
        if stats["free_pages"] == stats["total_pages"] and not stats["cache"]["copying"]:
            return stats["cache"]
        time.sleep(0.1)


def _drop_from_page_cache(folder: str) -> None:
    os.sync()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--characters", type=int, default=35_200, help="of the prompt")
    parser.add_argument("--kv-tokens", default="8448", help="just enough for one request, so that a second evicts it")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments, options = parser.parse_known_args()
    prompt = max(topics.values(), key=len)[: arguments.characters]

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        options += ["--kv-tokens", arguments.kv_tokens, "--cache-dir", folder]
        with spawned_server(arguments.model, options) as url:
            runs = {"cold": ask(url, prompt), "the pool": ask(url, prompt)}
            runs["cold, under another salt"] = ask(url, prompt, "other")
            runs["host memory"] = ask(url, prompt)
        with spawned_server(arguments.model, options) as url:
            _drop_from_page_cache(folder)
            runs["disk, after a restart"] = ask(url, prompt)

    cold = min((run for run in runs.values() if not run.cached_tokens), key=lambda run: run.seconds)
    print(f"| {cold.prompt_tokens:,} tokens | s | gain | cached tokens | pages from RAM | from disk | same answer |")
    print("|---" * 7 + "|")
    for name, run in runs.items():
        print(
            f"| {name} | {run.seconds:.2f} | {cold.seconds / run.seconds:.1f} | {run.cached_tokens:,} "
            f"| {run.pages_from_ram} | {run.pages_from_disk} | {'yes' if run.answer == cold.answer else 'no'} |"
        )


if __name__ == "__main__":
    main()
