"""Runs the application on the Ray that this process has joined, and shows what it reports."""

import logging
import threading
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from rich.console import Console
from rich.progress import Progress as Bars
from rich.progress import TaskID

from ktray.api.access import ApiKey
from ktray.cli.listener import Listener
from ktray.cluster.application import bind_application
from ktray.cluster.reporter import EventQueue, Reporter
from ktray.errors import KtrayError
from ktray.messages.progress import Event, Note, Progress, Ready, StartFailure
from ktray.settings import Settings

_APPLICATION = "ktray"


def deploy_and_follow(
    settings: Settings, key: ApiKey | None, listener: Listener, shared_cluster: bool, verbose: bool
) -> None:
    """Ends only by an exception. On a shared cluster it takes the application with it."""
    logging.getLogger("ray.serve").disabled = not verbose
    queue: Any = EventQueue.remote()  # type: ignore[attr-defined]
    options = listener.http_options()
    try:
        serve.start(http_options=options)
    except (RayError, RuntimeError) as error:
        raise KtrayError(f"Ray Serve did not start on {listener.url}: {_last_line(error)}") from None
    client = _get_global_client()
    assert client
    config = client.http_config
    if any(getattr(config, name) != value for name, value in options.items()):
        tls = f"with the certificate {config.ssl_certfile}" if config.ssl_certfile else "without TLS"
        raise KtrayError(
            f"Serve already listens on {config.host}:{config.port} in this cluster, {tls}; "
            "give the same options, or run `serve shutdown`"
        )
    if _APPLICATION in serve.status().applications:
        raise KtrayError(f"the cluster already has a Serve application named {_APPLICATION}")
    try:
        threading.Thread(target=_deploy, args=(settings, key, listener.url, Reporter(queue)), daemon=True).start()
        _follow(_events(queue), settings.served_name)
    finally:
        if shared_cluster:
            serve.delete(_APPLICATION)


def _deploy(settings: Settings, key: ApiKey | None, url: str, report: Reporter) -> None:
    try:
        serve.run(bind_application(settings, report, key), name=_APPLICATION)
        report(Ready(url))
    except Exception as error:  # a deployment that could say more has done so already
        report(StartFailure(f"the server did not start: {_last_line(error)}"))


def _events(queue: Any) -> Iterator[Event]:
    try:
        while True:
            yield ray.get(queue.get.remote())
    except RayError:
        raise KtrayError("the Ray cluster has gone away") from None


def _follow(events: Iterator[Event], name: str) -> None:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    tasks: dict[str, TaskID] = {}
    with Bars(console=console, auto_refresh=False, redirect_stdout=False) as bars:
        for event in events:
            match event:
                case Progress(task, fraction):
                    if task not in tasks:
                        tasks[task] = bars.add_task(task, total=1)
                    shown = bars.tasks[tasks[task]].completed  # events may overtake each other
                    bars.update(tasks[task], completed=max(shown, fraction), refresh=True)
                case Note(text):
                    console.print(text)
                case Ready(url):
                    for number in tasks.values():
                        bars.update(number, completed=1)
                    bars.stop()
                    console.print(f"Chat and status: {url}/")
                    print(f"Serving {name} at {url}/v1", flush=True)
                case StartFailure(cause):
                    raise KtrayError(cause)


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
