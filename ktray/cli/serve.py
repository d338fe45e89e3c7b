"""`ktray serve`."""

import os
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from ktray.cli.listener import Listener
from ktray.cli.portable import portable
from ktray.cli.watchdog import clean_up_and_exit, deaf_children, fork_under_watchdog, interrupt_on_signals
from ktray.cluster.environment import enter_embedded_environment, joining_environment
from ktray.cluster.log_output import lose_unwritable_output
from ktray.cluster.temp_folder import keep_folder
from ktray.errors import KtrayError
from ktray.settings import Settings, check_names

_EMBEDDED_WAIT = 30  # seconds; no node will join, so only a replica that is being replaced is waited for


def serve(
    settings: Settings,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    address: Annotated[str | None, typer.Option(help="Join this Ray cluster instead of starting one.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show the logs of Ray and of every actor.")] = False,
    api_key: Annotated[
        str | None, typer.Option(help="The key that clients must send. Other users can see it in `ps`.")
    ] = None,
    ssl_certfile: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate.")] = None,
    ssl_keyfile: Annotated[Path | None, typer.Option(help="Its private key.")] = None,
    also: Annotated[
        list[str] | None, typer.Option(metavar="MODEL", help="Serve this model too, with the same options. Repeatable.")
    ] = None,
) -> None:
    """Serve a model over HTTP, until Ctrl-C."""
    listener = Listener(host, port, ssl_certfile, ssl_keyfile)
    listener.check_tls()
    models = [settings, *(settings.model_copy(update={"model": model, "model_name": None}) for model in also or ())]
    check_names(models)
    lose_unwritable_output()
    scratch = fork_under_watchdog(settings.drain_timeout)
    status = 1
    try:
        from ktray.api.access import ApiKey

        key, models = ApiKey.find(api_key, settings.api_key_file), [*map(portable, models)]
        models = _join(models, address, verbose) if address else _embed(models, listener, scratch, verbose)

        from ktray.cli.deploy import deploy_and_follow

        deploy_and_follow(models, key, listener, shared_cluster=address is not None, verbose=verbose)
    except KeyboardInterrupt:
        status = 0
    except KtrayError as error:
        print(f"ktray: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        clean_up_and_exit(scratch, status)


def _embed(models: list[Settings], listener: Listener, scratch: Path, verbose: bool) -> list[Settings]:
    """Whatever can be refused is refused before Ray starts, and what does not fit, before it is downloaded."""
    from ktray.chat.codec import load_codec
    from ktray.models.model import Model
    from ktray.planner.hardware import probe_hardware
    from ktray.planner.planner import make_plan
    from ktray.weights.locate import locate_headers, locate_model, unambiguous

    listener.check_port()
    hardware, store_bytes, located = probe_hardware(), 0, []
    replicas = sum(settings.most_replicas for settings in models)
    for settings in models:
        with locate_headers(settings.model) as headers:
            plan = make_plan(settings, Model(headers, settings.rope_scaling), hardware)
            if plan.distinct_gpus and replicas > (gpus := len(hardware.usable_gpus)):
                raise KtrayError(f"{replicas} replicas need a GPU each, and there are {gpus}; serve fewer")
            store_bytes = max(store_bytes, plan.object_store_bytes)
            load_codec(headers, settings)
    for settings in models:
        path, wait = unambiguous(locate_model(settings.model)), min(settings.cluster_wait, _EMBEDDED_WAIT)
        located.append(settings.model_copy(update={"model": str(path), "cluster_wait": wait}))
    print("Starting Ray", file=sys.stderr)
    scratch.mkdir(0o700, parents=True, exist_ok=True)  # a cleaner may have removed it during a long download
    if overruled := enter_embedded_environment(scratch):
        print(f"Ignoring {', '.join(overruled)}, since ktray sets up the Ray that it starts", file=sys.stderr)

    from ktray.cluster.local import start_ray

    with deaf_children():
        start_ray(scratch, replicas * store_bytes, verbose, num_gpus=len(hardware.gpus))
    keep_folder(scratch)
    return located


def _join(models: list[Settings], address: str, verbose: bool) -> list[Settings]:
    os.environ.update(joining_environment(address))

    from ktray.cluster.local import join_ray

    join_ray(address, verbose)
    interrupt_on_signals()  # Ray has put in a handler of its own
    return models
