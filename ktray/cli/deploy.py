"""Runs the application on the Ray that this process has joined, and shows what it reports."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from rich.console import Console
from rich.progress import Progress as Bars
from rich.progress import TaskID

from ktray.api.access import ApiKey
from ktray.cli.listener import Listener
from ktray.cluster.application import ROUTER, bind_application, engine_names
from ktray.cluster.reporter import EventQueue, Reporter
from ktray.errors import KtrayError
from ktray.messages.progress import Event, Failure, Note, Progress, Ready, Waiting
from ktray.settings import Settings

_APPLICATION = "ktray"
_NOTICE_SECONDS = 1.5
_ENDING_SECONDS = 5
_FLUSH_SECONDS = 0.5  # for the last bytes to pass from the router through Serve's proxy


def deploy_and_follow(
    models: Sequence[Settings], key: ApiKey | None, listener: Listener, shared_cluster: bool, verbose: bool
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
        threading.Thread(target=_deploy, args=(models, key, listener.url, Reporter(queue)), daemon=True).start()
        events, console = (
            _events(queue),
            Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True),
        )
        url = _follow_start(events, console)
        try:
            console.print(f"Chat and status: {url}/")
            print(f"Serving {', '.join(settings.served_name for settings in models)} at {url}/v1", flush=True)
            for event in events:
                _show(event, console)
        except KeyboardInterrupt:
            _stop(models, console)
            raise
    finally:
        if shared_cluster:
            serve.delete(_APPLICATION)


def _deploy(models: Sequence[Settings], key: ApiKey | None, url: str, report: Reporter) -> None:
    try:
        serve.run(bind_application(models, report, key), name=_APPLICATION)
        report(Ready(url))
    except Exception as error:  # a deployment that could say more has done so already
        report(Failure(f"the server did not start: {_last_line(error)}"))


def _stop(models: Sequence[Settings], console: Console) -> None:
    """Lets running requests finish. Those that outlast the timeout or a second signal are ended with an error."""
    loop = asyncio.new_event_loop()  # in a thread of its own, so that a signal interrupts only the wait for it
    threading.Thread(target=loop.run_forever, daemon=True).start()
    seconds = models[0].drain_timeout
    drained = asyncio.run_coroutine_threadsafe(_call_replicas(ROUTER, "drain"), loop)
    with contextlib.suppress(KeyboardInterrupt):
        if futures.wait([drained], min(seconds, _NOTICE_SECONDS)).not_done:
            console.print(f"Waiting up to {seconds:g} s for running requests; Ctrl-C again ends them")
            futures.wait([drained], max(0, seconds - _NOTICE_SECONDS))
    if not drained.done():
        for name in engine_names(models):
            asyncio.run_coroutine_threadsafe(_call_replicas(name, "end_requests"), loop)
        futures.wait([drained], _ENDING_SECONDS)
    time.sleep(_FLUSH_SECONDS)


async def _call_replicas(deployment: str, method: str) -> None:
    with contextlib.suppress(RayError, RayServeException):
        await serve.get_deployment_handle(deployment, _APPLICATION).broadcast(method).results_async()


def _events(queue: Any) -> Iterator[Event]:
    try:
        while True:
            yield ray.get(queue.get.remote())
    except RayError:
        raise KtrayError("the Ray cluster has gone away") from None


def _follow_start(events: Iterator[Event], console: Console) -> str:
    """Returns the server's address. Only now does a failure end the command; later, Serve tries again."""
    tasks: dict[str, TaskID] = {}
    with Bars(console=console, auto_refresh=False, redirect_stdout=False) as bars:
        while True:
            match event := next(events):
                case Progress(task, fraction):
                    if task not in tasks:
                        tasks[task] = bars.add_task(task, total=1)
                    shown = bars.tasks[tasks[task]].completed  # events may overtake each other
                    bars.update(tasks[task], completed=max(shown, fraction), refresh=True)
                case Ready(url):
                    for number in tasks.values():
                        bars.update(number, completed=1)
                    return url
                case Failure(cause):
                    raise KtrayError(cause)
                case _:
                    _show(event, console)


def _show(event: Event, console: Console) -> None:
    match event:
        case Note(text):
            console.print(text)
        case Waiting(cause):
            console.print(f"Waiting: {cause}")
        case Failure(cause):
            console.print(f"Failed: {cause}")


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1]
