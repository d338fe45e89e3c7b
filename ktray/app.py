"""The Serve application: `import_path: ktray.app:build`."""

from typing import Any

from ray import serve

from ktray.cluster.application import bind_application
from ktray.cluster.redeploy import check_redeploy
from ktray.cluster.reporter import Reporter
from ktray.settings import parse_models


def build(args: dict[str, Any]) -> serve.Application:
    """`args` are the options in docs/options.md. This may run on any node."""
    models = parse_models(args)
    return bind_application(models, Reporter(), has_room_for_both=check_redeploy(models))
