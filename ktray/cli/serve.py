"""`ktray serve`."""

import os
import sys
import traceback
from pathlib import Path
from typing import Annotated

import typer

from ktray.cli.listener import Listener
from ktray.cli.watchdog import clean_up, fork_under_watchdog, interrupt_on_signals
from ktray.cluster.environment import LOOPBACK, NO_REPORTS, embedded_environment, is_loopback
from ktray.errors import KtrayError
from ktray.settings import Settings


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
) -> None:
    """Serve a model over HTTP, until Ctrl-C."""
    listener = Listener(host, port, ssl_certfile, ssl_keyfile)
    listener.check_tls()
    scratch = fork_under_watchdog()
    status = 1
    try:
        from ktray.api.access import ApiKey
        from ktray.chat.overrides import with_portable_overrides
        from ktray.kvcache.disk.folder import cache_folder

        key = ApiKey.find(api_key, settings.api_key_file)
        settings = with_portable_overrides(settings)
        if settings.cache_dir:  # Ray's processes have another working folder and another home
            settings = settings.model_copy(update={"cache_dir": str(cache_folder(settings.cache_dir))})
        settings = _join(settings, address, verbose) if address else _embed(settings, listener, scratch, verbose)
        interrupt_on_signals()  # Ray has put in a handler of its own

        from ktray.cli.deploy import deploy_and_follow

        deploy_and_follow(settings, key, listener, shared_cluster=address is not None, verbose=verbose)
    except KeyboardInterrupt:
        status = 0
    except KtrayError as error:
        print(f"ktray: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        clean_up(scratch)
        os._exit(status)  # Ray's exit handlers would wait for processes that are gone


def _embed(settings: Settings, listener: Listener, scratch: Path, verbose: bool) -> Settings:
    """Whatever can be refused is refused before Ray starts, and what does not fit, before it is downloaded."""
    from ktray.chat.codec import load_codec
    from ktray.models.model import Model
    from ktray.planner.hardware import probe_hardware
    from ktray.planner.planner import make_plan
    from ktray.weights.locate import locate_headers, locate_model, unambiguous

    listener.check_port()
    hardware = probe_hardware()
    with locate_headers(settings.model) as headers:
        plan = make_plan(settings, Model(headers, settings.rope_scaling), hardware)
        load_codec(headers, settings)
    path = unambiguous(locate_model(settings.model))
    print("Starting Ray", file=sys.stderr)
    os.environ.update(embedded_environment(scratch))

    from ktray.cluster.local import start_ray

    start_ray(scratch, plan.object_store_bytes, verbose, num_gpus=len(hardware.gpus))
    return settings.model_copy(update={"model": str(path), "model_name": settings.served_name})


def _join(settings: Settings, address: str, verbose: bool) -> Settings:
    os.environ.update(NO_REPORTS | (LOOPBACK if is_loopback(address.rpartition(":")[0]) else {}))

    from ktray.cluster.local import join_ray

    join_ray(address, verbose)
    path = Path(settings.model)  # the cluster's processes have another working folder
    model = str(path.absolute()) if path.exists() else settings.model
    return settings.model_copy(update={"model": model, "model_name": settings.served_name})
