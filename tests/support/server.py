"""`ktray serve` as a user runs it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ktray.cli.spawn import free_port

KTRAY = (sys.executable, "-m", "ktray")
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def get_json(url):
    """The status and the body."""
    try:
        with _DIRECT.open(url, timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def is_healthy(url):
    with contextlib.suppress(OSError, ValueError):  # nothing listens yet, or Serve has no such route yet
        return get_json(f"{url}/health")[0] == 200


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def pinned_cpus(process):
    return {cpu for thread in process.threads() if len(cpus := os.sched_getaffinity(thread.id)) == 1 for cpu in cpus}


def client_for(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, timeout=300)


def answer(client, request):
    """The greedy continuation of a `Request`, as token ids, and how much of its prompt was cached."""
    reply = client.completions.create(
        model="any",
        prompt=list(request.prompt),
        max_tokens=request.max_tokens,
        temperature=0,
        extra_body={"return_token_ids": True, "cache_salt": request.cache_salt},
    )
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


def complete(client, request):
    return answer(client, request)[0]


class Endpoint:
    """A server, with all of its processes below `process`."""

    def __init__(self, url):
        self.url, self.client = url, client_for(url)

    def stats(self):
        return get_json(f"{self.url}/stats")[1]

    def health(self):
        """Empty while there is no router."""
        with contextlib.suppress(OSError, ValueError):
            return get_json(f"{self.url}/health")[1]
        return {}

    def samples(self):
        with _DIRECT.open(f"{self.url}/metrics", timeout=120) as response:
            families = text_string_to_metric_families(response.read().decode())
            return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of its samples that have these labels."""
        return sum(s.value for s in self.samples() if s.name == f"ktray:{name}" and labels.items() <= s.labels.items())

    def wait_until_idle(self):
        wait_until(lambda: (s := self.stats())["free_pages"] == s["total_pages"] and not s["running"] + s["waiting"])

    def wait_until_saved(self):
        self.wait_until_idle()
        wait_until(lambda: not self.stats()["cache"]["copying"])

    def processes(self, title=""):
        """Those whose command line contains `title`. Ray puts an actor's class there."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found


class Server(Endpoint):
    def __init__(self, model, *options, command=KTRAY, env=None, cwd=None):
        port = free_port()
        super().__init__(f"http://127.0.0.1:{port}")
        self._folder = tempfile.TemporaryDirectory(dir="/tmp", prefix="")
        self.scratch = Path(self._folder.name)  # its TMPDIR
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, *self.arguments(str(model), str(port), [*map(str, options)])],
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TMPDIR": str(self.scratch)} | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    def arguments(self, model, port, options):
        return ["serve", model, "--port", port, *options]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        self.process.wait(120)
        print(self.output)
        self._log.close()
        self._folder.cleanup()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    def wait_until_ready(self):
        wait_until(lambda: f"{self.url}/v1" in self.output or self.process.poll() is not None, 500)
        assert self.process.poll() is None, self.output
        return self
