"""`ktray ktransformers`."""

import sys
from typing import Annotated

import typer

from ktray.cli.ktransformers.translate import translate
from ktray.cli.serve import serve


def ktransformers(
    context: typer.Context,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "--dry_run", help="Print the equivalent `ktray serve` command, and stop.")
    ] = False,
) -> None:
    """Run a command line of KTransformers' server, and import its rule file.

    Paste the old arguments after `ktray ktransformers`, with or without `python ktransformers/server/main.py`.

    Only --gguf_path is required. The options of `ktray serve`, except for --address, may be added.
    """
    translation = translate(context.args, dry_run)
    for note in translation.notes:
        print(f"note: {note}", file=sys.stderr)
    if dry_run:
        print(translation.command())
    else:
        print(f"Running: {translation.command()}", file=sys.stderr)
        listener = translation.listener
        protections = translation.api_key, listener.certificate, listener.private_key
        serve(translation.settings, listener.host, listener.port, None, translation.verbose, *protections)
